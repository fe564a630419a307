"""From a problem to a plan, and from that to the text of a kernel."""
