import os
import ssl
import subprocess

import e2b_code_interpreter
import httpx
import pytest
from e2b import Sandbox, SandboxException

import loopback
import servers
from conftest import Runner

pytestmark = pytest.mark.both


def reached(sandbox, ports):
    script = "for port in {} {}; do curl -fsm 20 http://127.0.0.1:$port >/dev/null && echo $port; done; true"
    return [int(port) for port in sandbox.commands.run(script.format(*ports)).stdout.split()]


def test_the_internet_is_the_operators_list(sandbox, outside):
    offered, withheld = outside
    assert reached(sandbox, outside) == [offered]
    sandbox.update_network({"deny_out": ["0.0.0.0/0"]})
    assert reached(sandbox, outside) == []
    sandbox.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": ["127.0.0.1"]})
    assert reached(sandbox, outside) == [offered]
    with pytest.raises(SandboxException, match=r"\[e2b\] allowed_hosts"):
        sandbox.update_network({"allow_out": [f"127.0.0.1:{withheld}"]})
    with Sandbox.create(allow_internet_access=False) as closed:
        assert reached(closed, outside) == []


def serve_a_page(sandbox):
    sandbox.files.write("index.html", "inside")
    server = sandbox.commands.run("python3 -um http.server --bind 127.0.0.1 8000", background=True)
    next(iter(server))


def test_a_port_is_public_unless_the_client_says_otherwise(plain, sandbox):
    def get(host, headers=None):
        return httpx.get(f"http://127.0.0.1:{plain.port}/", headers={"Host": host, **(headers or {})})

    assert sandbox.get_host(8000) == f"8000-{sandbox.sandbox_id}.localhost:{plain.port}"
    assert get(sandbox.get_host(8000)).status_code == 502
    serve_a_page(sandbox)
    assert get(sandbox.get_host(8000)).text == "inside"
    with Sandbox.create(network={"allow_public_traffic": False}) as private:
        serve_a_page(private)
        host, header = private.get_host(8000), "E2B-Traffic-Access-Token"
        assert get(host).status_code == get(host, {header: sandbox.traffic_access_token}).status_code == 403
        assert get(host, {header: private.traffic_access_token}).text == "inside"


def test_a_domain_is_enough(toolchains, monkeypatch):
    """With neither URL, each call goes by host name over TLS. The old interpreter's client knows no other way."""
    with servers.directory() as home:
        certificate, key, port = home / "cert.pem", home / "key.pem", loopback.free_port()
        signing = f"""
            openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -out {certificate} -keyout {key}
            -days 1 -subj /CN=test -addext subjectAltName=DNS:*.{loopback.DOMAIN} -addext basicConstraints=CA:false
        """
        subprocess.run(signing.split(), check=True)
        config = f'[http]\naddr = "127.0.0.1:{port}"\ntls_cert = "{certificate}"\ntls_key = "{key}"\n{toolchains}'
        with servers.daemon_in(home, config=config) as server:
            monkeypatch.setenv("E2B_API_KEY", Runner(server, port).new_key())
            monkeypatch.setenv("E2B_DOMAIN", f"{loopback.DOMAIN}:{port}")
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            monkeypatch.delenv("E2B_API_URL")
            monkeypatch.delenv("E2B_SANDBOX_URL")
            with e2b_code_interpreter.Sandbox.create(proxy=os.environ["HTTPS_PROXY"]) as sandbox:
                serve_a_page(sandbox)
                assert sandbox.run_code("open('index.html').read()").text == "inside"
                trusting = ssl.create_default_context(cafile=certificate)
                for url in f"https://{sandbox.get_host(8000)}", sandbox.download_url("index.html"):
                    assert httpx.get(url, verify=trusting).text == "inside"
