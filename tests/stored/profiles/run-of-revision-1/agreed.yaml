extends: network-400g
nodes: 2
