# One node in memory, with no authentication. Only pods of its own namespace can reach it, if the cluster's network
# enforces policies.
allowAnonymous: true

cache:
  memory: 4Gi

networkPolicy:
  clients:
    - podSelector: {}
