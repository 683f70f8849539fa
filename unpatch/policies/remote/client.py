from unpatch.policies.remote.survey import describe_server

__all__ = ["describe_server"]
