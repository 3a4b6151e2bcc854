"""The decisions behind kube-scheduler's verbs, apart from HTTP."""
