"""An OpenID provider on loopback. It is oidc-provider-mock, with a check of PKCE and faults to switch on."""

import functools
import json
import os
import threading
import warnings
from operator import attrgetter
from urllib.parse import parse_qs, quote, urlsplit

import flask
import httpx
from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from joserfc import jwt
from joserfc.jwk import RSAKey
from werkzeug.serving import WSGIRequestHandler, make_server

WARNINGS = "ignore::authlib.deprecate.AuthlibDeprecationWarning"
"""For `pytest.mark.filterwarnings`: the mock uses parts of Authlib that are deprecated."""

with warnings.catch_warnings(record=True):
    import oidc_provider_mock
    from oidc_provider_mock._app import OpenIDCode

# The mock's last release for Python 3.11 is older than our Authlib. These bridge the two, on the provider's side only.
for _name in ("redirect_uri", "data"):
    setattr(FlaskOAuth2Request, _name, property(attrgetter(f"payload.{_name}")))
OpenIDCode.resolve_client_private_key = lambda self, client: _published_key()
OpenIDCode.get_client_claims = lambda self, client: {"iss": self.get_jwt_config(None)["iss"], "aud": client.id}


def _published_key():
    return _imported(json.dumps(flask.g.oidc_provider_mock_storage.jwk.as_dict(is_private=True)))


@functools.cache  # checking a private key takes a fifth of a second
def _imported(key):
    return RSAKey.import_key(json.loads(key))


class _Quiet(WSGIRequestHandler):
    def log(self, *args):
        pass


class Provider:
    """In a browser, its form takes the subject in the field `sub`, and has the buttons Authorize and Deny."""

    def __init__(self, *redirect_uris):
        """Given addresses, it registers a client for them and checks its secret. Otherwise it takes any client."""
        self.redirect_uris = redirect_uris
        self.client_id, self.client_secret = "loadline", "the client's secret"
        self.reset()
        self._challenges = {}
        self._http = httpx.Client(trust_env=False, timeout=60)
        app = oidc_provider_mock.app(require_nonce=True, require_client_registration=bool(redirect_uris))
        app.before_request(self._before)
        app.after_request(self._after)
        self._server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=_Quiet)
        self.issuer = f"http://127.0.0.1:{self._server.server_port}"

    def reset(self):
        self.claims = {}
        """Replace those of each ID token, which is signed again. None takes one out."""
        self.signing_key = None
        """Signs ID tokens in place of the published key."""
        self.answers = {}
        """What Flask answers for a path, in place of the provider."""
        self.discovery = {}
        """Replaces parts of the discovery document."""
        self.issued = []
        """Every code and token that it has given out."""

    def __enter__(self):
        os.environ["AUTHLIB_INSECURE_TRANSPORT"] = "1"  # for the provider's side; Loadline does not read it
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        if self.redirect_uris:
            client = self._http.post(f"{self.issuer}/oauth2/clients", json={"redirect_uris": self.redirect_uris}).json()
            self.client_id, self.client_secret = client["client_id"], client["client_secret"]
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._http.close()
        self._server.shutdown()
        self._server.server_close()

    @property
    def environment(self):
        return {
            "LOADLINE_OIDC_ISSUER": self.issuer,
            "LOADLINE_OIDC_CLIENT_ID": self.client_id,
            "LOADLINE_OIDC_CLIENT_SECRET": self.client_secret,
        }

    def add(self, subject, **claims):
        """Or replaces. With `preferred_username="ada"`, the person is `ada@sso` in Loadline."""
        self._http.put(f"{self.issuer}/users/{quote(subject)}", json=claims).raise_for_status()

    def authorise(self, url, subject):
        """Fills in the form at `url`, and gives the address that the browser is sent back to. None refuses consent."""
        assert url.startswith(self.issuer)
        return self._http.post(url, data={"sub": subject} if subject else {"action": "deny"}).headers["Location"]

    def _before(self):
        request = flask.request
        if request.path == "/oauth2/token" and request.path not in self.answers:
            challenge = create_s256_code_challenge(request.form.get("code_verifier", ""))
            if self._challenges.get(request.form.get("code")) != ("S256", challenge):
                return {"error": "invalid_grant"}, 400
        return self.answers.get(request.path)

    def _after(self, response):
        request = flask.request
        if request.path in self.answers:
            return response
        if request.path == "/oauth2/authorize":
            for code in parse_qs(urlsplit(response.location or "").query).get("code", []):
                self._challenges[code] = (request.args.get("code_challenge_method"), request.args.get("code_challenge"))
                self.issued.append(code)
        elif request.path == "/.well-known/openid-configuration":
            return flask.jsonify(response.json | self.discovery)
        elif request.path == "/oauth2/token" and response.status_code == 200:
            tokens = response.json
            if self.claims or self.signing_key:
                tokens["id_token"] = self._altered(tokens["id_token"])
            self.issued += [tokens[name] for name in ("id_token", "access_token", "refresh_token")]
            return flask.jsonify(tokens)
        return response

    def _altered(self, id_token):
        key = _published_key()
        token = jwt.decode(id_token, key)
        claims = {name: value for name, value in (token.claims | self.claims).items() if value is not None}
        return jwt.encode(token.header, claims, self.signing_key or key)
