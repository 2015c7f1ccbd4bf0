"""A real nginx in front of the backends: one OTLP endpoint for each protocol, which checks an API key."""

import contextlib
import signal

from tests.backends.servers import program
from tests.support.daemon import method_of
from tests.support.service import Service

KEY_HEADER = "x-api-key"
KEY = "first-key"

# The checks test for files, so a change applies to the very next request. After a reload, an old worker
# would go on answering for a moment. With no master process, a kill leaves no worker behind.
_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr notice;
events {{}}
http {{
    log_format answers '$request_uri $status';
    access_log /dev/stdout answers;
    client_max_body_size {max_body_size};
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    server {{
        listen {http};
        listen {grpc} http2;
        if (-f "{folder}/no-routes") {{ return 404; }}
        if (!-f "{folder}/key-$http_x_api_key") {{ return 401; }}
        {locations}
    }}
}}
"""


class Nginx(Service):
    """*backends* maps each signal to its server. At first it accepts `KEY`."""

    ready_line = "getrlimit(RLIMIT_NOFILE)"  # the last notice of its start, logged once it listens

    def __init__(self, folder, backends):
        super().__init__(folder, ("grpc", "http"))
        self.backends = backends
        self.max_body_size = "1m"
        """nginx's default. A change applies from the next start."""
        self.folder.mkdir()
        self.accept_only(KEY)

    def arguments(self):
        locations = []
        for kind, backend in self.backends.items():
            locations.append(f"location = /v1/{kind.label} {{ proxy_pass {backend.otlp_url}; }}")
            if "grpc" in backend.ports:
                locations.append(f"location = {method_of(kind)} {{ grpc_pass {backend.address('grpc')}; }}")
        config = self.folder / "nginx.conf"
        config.write_text(
            _CONFIG.format(
                folder=self.folder,
                max_body_size=self.max_body_size,
                locations="\n".join(locations),
                **{name: self.address(name) for name in self.ports},
            )
        )
        return [program("nginx"), "-e", "stderr", "-p", self.folder, "-c", config]

    def stop(self, how=signal.SIGKILL, timeout=60):
        """Without a master process, nginx can miss a SIGTERM that comes just before it waits for events."""
        return super().stop(how, timeout)

    def accept_only(self, key):
        """Any other key gets 401."""
        for path in self.folder.glob("key-*"):
            path.unlink()
        (self.folder / f"key-{key}").touch()

    @contextlib.contextmanager
    def without_routes(self):
        """Every request gets 404, as from an ingress with no pods behind it."""
        (flag := self.folder / "no-routes").touch()
        yield
        flag.unlink()

    def statuses(self, kind):
        """The HTTP status of each answer for this signal since the last start, in order."""
        paths = (f"/v1/{kind.label}", method_of(kind))
        return [int(status) for path, status in map(str.split, self.printed.copy()) if path in paths]
