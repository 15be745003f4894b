"""TLS certificates, and network namespaces that simulate two hosts."""

import datetime
import ipaddress
import os
import subprocess
from contextlib import contextmanager

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

HOSTS = "10.77.0.1", "10.77.0.2"


def make_certificate(directory, name):
    """Write a self-signed certificate for loopback and `HOSTS`. Return its path and its key's."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    names = [x509.IPAddress(ipaddress.ip_address(host)) for host in ("127.0.0.1", *HOSTS)]
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    certificate_path = directory / f"{name}.pem"
    key_path = directory / f"{name}.key"
    certificate_path.write_bytes(certificate.public_bytes(pem))
    key_format = serialization.PrivateFormat.PKCS8
    key_path.write_bytes(key.private_bytes(pem, key_format, serialization.NoEncryption()))
    return certificate_path, key_path


@contextmanager
def create_two_hosts():
    """Create two namespaces that reach only each other. Yield the command prefix of each."""

    def run_ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)

    names = [f"rlwire-{os.getpid()}-{index}" for index in range(2)]
    try:
        for name in names:
            run_ip(f"netns add {name}")
        run_ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, host in zip(names, HOSTS, strict=True):
            run_ip(f"-n {name} address add {host}/24 dev wire")
            run_ip(f"-n {name} link set wire up")
            run_ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
