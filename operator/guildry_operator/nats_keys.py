"""The keys and signed claims (JWTs) that give each namespace its own NATS account. No I/O.

Every private key derives from one seed. An account's id, under which NATS files its data, is a hash of the
namespace's name that nobody has a private key for; so replacing or losing the seed loses no data.
"""

import base64
import binascii
import hashlib
import hmac
import json
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

SYSTEM = "$SYS"  # in place of a namespace, which can't have this name

_UNLIMITED = -1
_TRAFFIC = {"subs": _UNLIMITED, "data": _UNLIMITED, "payload": _UNLIMITED}


def account_id(namespace: str) -> str:
    return _nkey("A", hashlib.sha256(f"guildry.dev/account/{namespace}".encode()).digest())


class Issuer:
    def __init__(self, seed: bytes) -> None:
        self._seed = seed

    def server_config(self, now: int) -> str:
        """What a server needs to trust this issuer. Nothing in it is secret."""
        system = account_id(SYSTEM)
        claims = {"type": "operator", "system_account": system}
        operator = self._sign("O", "", self._public("O", ""), "guildry", now, claims)
        return f'operator: "{operator}"\nresolver_preload: {{{system}: "{self.account(SYSTEM, 0, now)}"}}\n'

    def account(self, namespace: str, disk_bytes: int, now: int) -> str:
        """Of two versions of an account, servers keep the one with the later `now`."""
        limits = {**_TRAFFIC, "conn": _UNLIMITED, "leaf": 0}
        if disk_bytes:
            limits |= {"disk_storage": disk_bytes, "streams": _UNLIMITED, "consumer": _UNLIMITED}
        else:
            limits |= {"imports": _UNLIMITED, "exports": _UNLIMITED, "wildcards": True}
        claims = {"type": "account", "limits": limits, "signing_keys": [self._public("A", namespace)]}
        return self._sign("O", "", account_id(namespace), namespace, now, claims)

    def token(self, namespace: str) -> str:
        """Whoever presents it is in the namespace's account. It is the same on every call."""
        claims = {"type": "user", "bearer_token": True, "issuer_account": account_id(namespace), **_TRAFFIC}
        return self._sign("A", namespace, self._public("U", namespace), namespace, 1, claims)

    def route_password(self) -> str:
        return self._derive("route", "").hex()

    def _derive(self, role: str, namespace: str) -> bytes:
        return hmac.digest(self._seed, f"{role}/{namespace}".encode(), "sha256")

    def _key(self, role: str, namespace: str) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self._derive(role, namespace))

    def _public(self, role: str, namespace: str) -> str:
        return _nkey(role, self._key(role, namespace).public_key().public_bytes_raw())

    def _sign(
        self, role: str, namespace: str, subject: str, name: str, now: int, nats: dict[str, Any]
    ) -> str:
        issuer = self._public(role, namespace)
        claims = {"iat": now, "iss": issuer, "sub": subject, "name": name, "nats": {**nats, "version": 2}}
        claims["jti"] = hashlib.sha256(json.dumps(claims).encode()).hexdigest()[:32]
        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        signed = ".".join(
            _base64(json.dumps(part, separators=(",", ":")).encode()) for part in (header, claims)
        )
        return f"{signed}.{_base64(self._key(role, namespace).sign(signed.encode()))}"


def _nkey(role: str, public: bytes) -> str:
    """NATS's text form of a public key, whose first letter is its role: Operator, Account or User."""
    body = bytes([(ord(role) - ord("A")) << 3]) + public
    return base64.b32encode(body + binascii.crc_hqx(body, 0).to_bytes(2, "little")).decode()


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
