import re

import pytest

from pytest_fabric.cluster.launchers.hosts import MAX_HOSTS, read_hosts
from pytest_fabric.errors import InputError


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n2,n10, n1", "n2 n10 n1"),
        ("gpu[08-11]", "gpu08 gpu09 gpu10 gpu11"),
        ("n[9-10,3],login", "n9 n10 n3 login"),
        ("r[1-2]n[01-02].example.org", "r1n01.example.org r1n02.example.org r2n01.example.org r2n02.example.org"),
        ("10.0.0.[1-2]", "10.0.0.1 10.0.0.2"),
        ("\nn1\nn2\n", "n1 n2"),
    ],
)
def test_a_list_keeps_its_order(text, hosts, tmp_path):
    assert read_hosts([text], tmp_path) == hosts.split()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "names no host"),
        ("n1,,n2", "an empty name"),
        ("n1,", "an empty name"),
        ("n[1-3],N2", "`N2` is named twice"),
        ("-oProxyCommand=x", "cannot be a node's name"),
        ("n1;true", "cannot be a node's name"),
        ("n1,@compute", "cannot be a node's name"),
        ("n\x1b1", "`n\\x1b1` cannot be"),
        ("n1 n2", "Separate names with commas"),
        ("ubuntu@n1", "ssh config"),
        ("fe80::1", "ssh config"),
        ("./hosts", "--fabric-hosts=@FILE"),
        ("n[1-2", "do not pair up"),
        ("n1]", "do not pair up"),
        ("n[a-c]", "must hold numbers"),
        ("n[]", "must hold numbers"),
        ("n[5-2]", "runs backwards"),
        ("n[1-999999999999]", "limit of 4,096"),
        ("a[1-4000]b[1-4000]c[1-4000]", "limit of 4,096"),
        ("a[1-4000]\nb[1-4000]", "limit of 4,096"),
        ("@absent", "absent cannot be read: No such file"),
        ("@", "Is a directory"),
        ("@/dev/zero", "larger than the limit"),
    ],
)
def test_a_bad_list_is_refused_with_the_cause(text, problem, tmp_path):
    with pytest.raises(InputError, match=f"^--fabric-hosts.*{re.escape(problem)}"):
        read_hosts([text], tmp_path)


def test_the_limit_itself_is_allowed(tmp_path):
    assert len(read_hosts([f"n[1-{MAX_HOSTS}]"], tmp_path)) == MAX_HOSTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_file_is_read_as_people_save_it(encoding, tmp_path):
    text = "b slots=8 max_slots=8\r\n\r\n# réservé\r\n  a[1-2]\t# rack 2\r\nc:8\nd, e"
    (tmp_path / "my hosts").write_bytes(text.encode(encoding))
    assert read_hosts(["@my hosts"], tmp_path) == ["b", "a1", "a2", "c", "d", "e"]


def test_an_error_in_a_file_has_its_line(tmp_path):
    (tmp_path / "hosts").write_text("n1\n# spare\n10.0.0.2 n2\n")
    with pytest.raises(InputError, match=r"hosts:3: `10\.0\.0\.2 n2` cannot be"):
        read_hosts(["@hosts"], tmp_path)


def test_an_invisible_character_in_a_name_is_named(tmp_path):
    with pytest.raises(InputError, match=r"It holds the character U\+200B"):
        read_hosts(["n1\u200b"], tmp_path)
