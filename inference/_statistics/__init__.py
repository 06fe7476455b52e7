"""Statistical routines that several inference methods use."""
