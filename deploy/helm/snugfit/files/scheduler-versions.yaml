# The kube-scheduler for a cluster whose version names no patch release, as under Argo CD.
v1.26: v1.26.15
v1.27: v1.27.16
v1.28: v1.28.15
v1.29: v1.29.15
v1.30: v1.30.14
v1.31: v1.31.14
v1.32: v1.32.10
v1.33: v1.33.6
v1.34: v1.34.3
v1.35: v1.35.0
