"""nginx as a caching proxy, tuned to be as fast as it can be."""

import os
import resource
from pathlib import Path

from testbed.server import Server
from testbed.tools import Command, program

# tcp_nopush stays off: with it, the tail of a 100 KiB reply waits on loopback and nginx is many times slower.
_CONFIG = """
{user}
daemon off;
pid nginx.pid;
error_log stderr warn;
worker_processes {workers};
worker_rlimit_nofile {descriptors};
events {{ worker_connections 4096; }}
http {{
    access_log off;
    sendfile {sendfile};
    sendfile_max_chunk 0;
    tcp_nodelay on;
    keepalive_requests 1000000000;
    open_file_cache max={open_files} inactive=1h;
    open_file_cache_valid 1h;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    proxy_cache_path cache levels=1:2 keys_zone=objects:32m max_size=16g inactive=1d use_temp_path=off;
    upstream origin {{ server 127.0.0.1:{origin_port}; keepalive 64; }}
    server {{
        listen 127.0.0.1:{port} reuseport backlog=4096;
        location / {{
            slice 8m;
            proxy_cache objects;
            proxy_cache_key $uri$slice_range;
            proxy_cache_valid 200 206 1d;
            proxy_cache_lock on;
            {buffers}
            proxy_ignore_headers Vary;
            proxy_http_version 1.1;
            proxy_pass_request_headers off;
            proxy_set_header Connection "";
            proxy_set_header Host 127.0.0.1;
            proxy_set_header Range $slice_range;
            proxy_pass http://origin;
        }}
    }}
}}
"""


class Nginx(Server):
    """It checks no signature and makes none, so the origin must let anyone read the objects.

    It keeps the files of `objects` open, as far as the host's limit allows. `large_buffers` makes a miss cheaper.
    """

    def __init__(
        self, folder: Path, origin_port: int, sendfile: bool = True, objects: int = 10_000, large_buffers: bool = False
    ) -> None:
        super().__init__(folder)
        descriptors = min(objects + 10_000, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        config = _CONFIG.format(
            # Started by root, the workers would become `nobody`, who cannot enter the folder.
            user="user root;" if os.geteuid() == 0 else "",
            workers=len(os.sched_getaffinity(0)),
            sendfile="on" if sendfile else "off",
            descriptors=descriptors,
            open_files=min(objects, descriptors * 19 // 20),
            buffers="proxy_buffers 8 256k; proxy_temp_file_write_size 512k;" if large_buffers else "",
            port=self.port,
            origin_port=origin_port,
        )
        (folder / "nginx.conf").write_text(config)

    def command(self) -> Command:
        return [program("nginx"), "-e", "stderr", "-p", self.folder, "-c", "nginx.conf"]
