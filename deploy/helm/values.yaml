image:
  # No image is published. Build one from the Dockerfile, and push it to a registry of your own.
  repository: registry.example.com/nearside
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Folders on each node. They are created if missing, and given to nearside's user.
hostPaths:
  cache: [/mnt/nvme0/nearside]  # one for each disk
  cacheOnRootDisk: false        # false: a pod does not start until a disk of its own is mounted for each
  state: /var/lib/nearside      # temporary keys, and the writes of a `disk` stage
  socket: /run/nearside         # for `nearside exec` in a job's pod

# Prefixes whose objects never change and all have the same readers, such as s3://datasets/imagenet/.
datasets: []

# The config file, with the keys of docs/configuration.md. The chart adds addresses, folders, [cluster] and [kubernetes].
config:
  cache:
    size: 100GiB
    memory: 512MiB
  # Helm deletes a key that is left blank. The schema requires this one, so that a blank is refused.
  origin:
    - {buckets: ["*"]}  # Amazon S3; for another store, add endpoint: "https://store.example.com"
  # identity:
  #   - {access_key: team-a, secret_key_file: /etc/nearside/secrets/team-a, role_arn: "arn:aws:iam::111122223333:role/team-a"}
  # rule:
  #   - {prefix: models/, max_age: 10m}
  #   - {prefix: checkpoints/, stage: disk}

# Names of Secrets in the release's namespace.
secrets:
  cluster: ""  # its key `secret` admits a peer; default: the chart makes one
  env: ""      # becomes variables, such as the node's own AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
  files: ""    # becomes files in /etc/nearside/secrets, for secret_key_file, cert_file and the like

env: []

serviceAccount:
  annotations: {}  # such as eks.amazonaws.com/role-arn

network:
  # How jobs reach their node's nearside.
  #   service:      http://RELEASE.NAMESPACE.svc:7373
  #   hostPort:     that, and port 7373 of the node's address
  #   hostNetwork:  http://127.0.0.1:7373, from pods that use the host's network too
  mode: service
  bindAddress: 0.0.0.0  # "[::]" in an IPv6 cluster
  ports: {s3: 7373, admin: 7374, peer: 7375}

networkPolicy:
  enabled: true
  s3From: []  # default: everyone
  adminFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

seccomp:
  # true: install a profile that allows io_uring on each node. false: the runtime's own, which usually forbids it.
  ioUring: true
  kubeletRoot: /var/lib/kubelet

# Without a CPU request, busy jobs starve the pod. An update runs two pods, and the scheduler ends a job if the node has
# no room for the second one's request, so keep it small.
# No limits: the page cache that serves hot blocks counts against a memory limit.
resources:
  requests: {cpu: 100m}

nodeSelector: {}
affinity: {}
# Do not tolerate everything: Karpenter waits only for pods that it evicts, and nearside flushes when evicted.
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: amd.com/gpu, operator: Exists}
  - {key: aws.amazon.com/neuron, operator: Exists}
  - {key: google.com/tpu, operator: Exists}

# With any class of your own, the kubelet and the OOM killer take nearside before the jobs that depend on it.
priorityClassName: system-node-critical
podAnnotations: {}

# Must cover the flush of a full stage. `shutdown_grace` is 20 s less, unless `config` sets it.
terminationGracePeriodSeconds: 900
# How many nodes an update works on at once.
updateAtOnce: 10%

# Runs `nearside tier`, for rules with `archive_after`.
tier:
  enabled: false
  schedule: "17 3 * * *"
  dryRun: false
  ignoreLostNodes: false  # true: a killed node does not put off archiving; see docs/tiers.md

podMonitor:
  enabled: false  # needs the Prometheus Operator
  labels: {}
