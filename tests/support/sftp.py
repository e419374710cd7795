"""A real SFTP server on loopback, which can drop its connections."""

import asyncio
import threading

import asyncssh


class SftpServer:
    def __init__(self):
        self.options = {"username": "u", "password": "dummy"}
        self.options.update(look_for_keys=False, allow_agent=False)
        self._connections = connections = []

        class Anyone(asyncssh.SSHServer):
            def connection_made(self, connection):
                connections.append(connection)

            def begin_auth(self, username):
                return True

            def password_auth_supported(self):
                return True

            def validate_password(self, username, password):
                return password == "dummy"

        async def listen():
            keys = [asyncssh.generate_private_key("ssh-ed25519")]
            return await asyncssh.listen(
                "127.0.0.1", 0, server_factory=Anyone, server_host_keys=keys, sftp_factory=True
            )

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._server = asyncio.run_coroutine_threadsafe(listen(), self._loop).result()

    @property
    def connections_made(self):
        return len(self._connections)

    def url_of(self, folder):
        return f"sftp://127.0.0.1:{self._server.get_port()}{folder}"

    def drop_connections(self):
        for connection in self._connections:
            self._loop.call_soon_threadsafe(connection.abort)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._server.close)
        self.drop_connections()
