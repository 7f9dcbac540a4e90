"""One page of a job: navigation, request monitoring, interception and script evaluation."""
