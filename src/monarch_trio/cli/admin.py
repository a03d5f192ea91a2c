"""The commands that look into a running program, through its `serve_admin`."""

import http.client
import json
import urllib.error
import urllib.request

import click

_url = click.argument("url", envvar="MONARCH_ADMIN_URL", required=False)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")
_timeout = click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=30.0,
    show_default=True,
    help="How many seconds to wait for the controller.",
)


def _show(url: str | None, route: str, timeout: float) -> None:
    if url is None or not url.strip().startswith(("http://", "https://")):
        raise click.UsageError("give the URL that serve_admin yielded, or set MONARCH_ADMIN_URL")
    # No proxy, which would see the token.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{url.strip().rstrip('/')}/{route}", timeout=timeout) as response:
            text = response.read().decode()
        if route.endswith(".json"):  # in ASCII, so that no control code reaches the terminal
            text = json.dumps(json.loads(text), indent=2)
    except urllib.error.HTTPError as error:
        error.close()
        hint = "; use the whole URL, with its token" * (error.code == 403)
        raise click.ClickException(f"the server answered {error.code}{hint}") from None
    except TimeoutError:
        raise click.ClickException(
            f"no answer in {timeout:g} s: the controller's own loop is blocked"
        ) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise click.ClickException(f"cannot reach the admin view: {reason}") from None
    click.echo(text.rstrip("\n"))


@click.command()
@_url
@_json
@_timeout
def status(url: str | None, as_json: bool, timeout: float) -> None:
    """Print the hosts, procs and actors of a running program.

    URL is what serve_admin yielded. The default is $MONARCH_ADMIN_URL.
    """
    _show(url, "status.json" if as_json else "status.txt", timeout)


@click.command()
@_url
@click.option("--all", "everything", is_flag=True, help="Show the runtime's own frames too.")
@_json
@_timeout
def stacks(url: str | None, everything: bool, as_json: bool, timeout: float) -> None:
    """Show who waits for whom, and which ranks are at the same place.

    URL is what serve_admin yielded. The default is $MONARCH_ADMIN_URL.
    """
    _show(url, "stacks.json" if as_json else "stacks.txt" + "?all=1" * everything, timeout)
