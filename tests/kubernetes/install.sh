#!/usr/bin/env bash
# Unpacks Kubernetes (conda-forge) and containerd (Debian) into a folder, about 800 MB. It changes nothing outside it.
set -euo pipefail
mkdir -p "$1"
cd "$1"
[ -x conda/bin/kubelet ] || micromamba create --yes --quiet --prefix "$PWD/conda" --override-channels \
  --channel conda-forge kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd runc
mkdir -p debs/lists/partial
cd debs
apt-get -o Dir::State::Lists="$PWD/lists" update -qq
apt-get -o Dir::State::Lists="$PWD/lists" download -qq busybox-static containerd containernetworking-plugins
for package in *.deb; do dpkg --extract "$package" ../debian; done
cd ..
rm -r debs
touch installed
