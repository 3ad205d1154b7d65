import subprocess


def write_certificate(folder, password=None):
    """A self-signed one for 127.0.0.1. Returns its file and its key's."""
    files = folder / "cert.pem", folder / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    locking = ["-passout", f"pass:{password}"] if password else ["-nodes"]
    subprocess.run([*make.split(), *locking, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files


def tls_flags(files):
    return "--ssl-certfile", files[0], "--ssl-keyfile", files[1]
