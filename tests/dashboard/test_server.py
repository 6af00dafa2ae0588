import re
import socket
import subprocess
import sys

import httpx
import pytest

from paceline.dashboard.server import serve


def test_the_printed_link_is_on_loopback_and_works_only_with_its_token(link):
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{32}", link)
    with httpx.Client(trust_env=False, timeout=60) as client:
        assert client.get(link).status_code == 200
        assert client.get(link.partition("?")[0]).status_code == 401


def test_a_folder_that_does_not_exist_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="typo is not a folder"):
        serve(tmp_path / "typo")


def test_a_port_in_use_is_refused_with_the_way_out(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="port 0"):
        serve(tmp_path, port=taken.getsockname()[1])


def test_control_loads_no_numpy():
    code = "import sys; from paceline import Control; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"False"]
