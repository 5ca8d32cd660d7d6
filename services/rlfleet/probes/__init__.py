"""Short-lived processes that measure what the plan and the doctor report."""
