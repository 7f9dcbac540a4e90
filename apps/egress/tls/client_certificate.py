"""An identity's client certificate, as the gate receives it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ClientCertificate:
    origins: tuple[str, ...]
    """The https origins that it is offered to, each as `URL.origin` writes it."""
    chain_pem: str = field(repr=False)
    """The certificate, followed by any intermediate ones."""
    key_pem: str = field(repr=False)
    """Its private key, not encrypted."""
