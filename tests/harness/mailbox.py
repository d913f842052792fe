"""A real SMTP server, which keeps what it is sent."""

import email
import email.policy
import re
import ssl

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from .certificates import make_pair, make_signed_pair
from .peers import free_port
from .server import eventually

LOGIN = ("mqtt", "pa$$ word")


class Mailbox:
    def __init__(self, folder):
        self._folder = folder
        self._controller = None
        self._port = free_port()
        self.messages = []

    def start(self, security="starttls"):
        """With TLS, it also needs a login."""
        options = {}
        if security != "none":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            ca = make_pair(self._folder, "smtp-ca")
            context.load_cert_chain(*make_signed_pair(self._folder, "smtp", ca))
            options = {"authenticator": self._authenticate, "auth_require_tls": security == "starttls"}
            options["tls_context" if security == "starttls" else "ssl_context"] = context
        self._needs_login = security != "none"
        self._controller = Controller(self, "127.0.0.1", self._port, ready_timeout=30, **options)
        self._controller.start()
        return self

    def table(self, security="starttls"):
        text = f'[mail]\nhost = "127.0.0.1"\nport = {self._port}\nfrom = "Example <mqtt@example.com>"\n'
        if security == "none":
            return text + 'security = "none"\n'
        (self._folder / "smtp-password").write_text(f"\ufeff{LOGIN[1]}\r\n")
        login = f'username = "{LOGIN[0]}"\npassword_file = "smtp-password"\n'
        return f'{text}{login}security = "{security}"\nca = "smtp-ca.crt"\n'

    def _authenticate(self, _server, _session, _envelope, _mechanism, data):
        return AuthResult(success=(data.login.decode(), data.password.decode()) == LOGIN, handled=False)

    async def handle_DATA(self, _server, session, envelope):  # noqa: N802 (aiosmtpd chooses the name)
        if self._needs_login and not session.authenticated:
            return "530 Authentication required"
        self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def take(self, address, subject):
        """Waits for a message, and returns its text."""
        found = eventually(
            lambda: [m for m in self.messages if m["To"] == address and subject in m["Subject"]]
        )
        self.messages.remove(found[0])
        return found[0].get_content()

    def take_secret(self, address, subject):
        return re.search(r"#(\w+)", self.take(address, subject))[1]

    def close(self):
        if self._controller:
            self._controller.stop()
