# Needs a KubeRay with authOptions, the image in a registry, and a secret with the AWS_* variables
# of your S3 and, for gated models, HF_TOKEN. Each retry builds a new cluster and resumes from S3.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: unpatch
spec:
  entrypoint: unpatch run /opt/source/configs/pi05.yaml --out s3://MY-BUCKET/pi05 --address auto
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    authOptions:
      mode: token
    enableInTreeAutoscaling: true # a run asks for the nodes that its backlog could use
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          securityContext: &unprivileged
            runAsNonRoot: true
            runAsUser: 1000
          containers:
            - name: head
              image: &image MY-REGISTRY/unpatch:0.4.0
              envFrom:
                - secretRef: {name: unpatch}
              resources:
                limits: {cpu: "4", memory: 32Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            securityContext: *unprivileged
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}
