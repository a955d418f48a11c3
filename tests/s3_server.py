"""A real S3 server on loopback: `from s3_server import s3, s3_endpoint`, then take the `s3` fixture."""

import subprocess
import sys
import uuid
from dataclasses import dataclass

import pytest
from pyarrow import fs

# The server ends when its standard input closes, so it cannot outlive the tests even if they are killed.
SERVE = """
import sys
from moto.server import ThreadedMotoServer
server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@dataclass(frozen=True)
class Bucket:
    name: str
    endpoint: str
    filesystem: fs.S3FileSystem

    def uri(self, path=""):
        """The address is in the URI, so that no process, whatever its environment, turns to an AWS host."""
        return f"s3://{self.name}/{path}?endpoint_override={self.endpoint}&scheme=http&region=us-east-1"

    def keys(self):
        entries = self.filesystem.get_file_info(fs.FileSelector(self.name, recursive=True))
        return sorted(entry.path.removeprefix(f"{self.name}/") for entry in entries if entry.is_file)


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    """The server's host and port. The environment, which child processes inherit, points only there."""
    folder = tmp_path_factory.mktemp("s3")
    with pytest.MonkeyPatch.context() as patch, (folder / "server.log").open("w") as log:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, str(folder / "absent"))
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "testing")
        for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
            patch.setenv(name, "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        command = [sys.executable, "-c", SERVE]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as server:
            try:
                port = server.stdout.readline().strip()
                assert port, f"the S3 server did not start; see {log.name}"
                patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
                yield f"127.0.0.1:{port}"
            finally:
                server.kill()


@pytest.fixture
def s3(s3_endpoint):
    """A new, empty bucket."""
    filesystem = fs.S3FileSystem(
        endpoint_override=s3_endpoint, scheme="http", region="us-east-1", allow_bucket_creation=True
    )
    bucket = Bucket(f"bucket-{uuid.uuid4().hex[:12]}", s3_endpoint, filesystem)
    filesystem.create_dir(bucket.name)
    return bucket
