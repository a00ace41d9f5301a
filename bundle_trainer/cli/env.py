"""`bt env`."""

from bundle_trainer.cli import options as o


def env(json: o.Json = False) -> None:
    """Show versions and devices, for a bug report."""
    from bundle_trainer.cli.output import Output

    with Output(json) as output:
        from bundle_trainer import api

        facts = api.env()
        output.document(facts)
        output.facts(facts)
