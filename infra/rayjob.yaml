# A night's tuning on Kubernetes, with KubeRay 1.5.1 or later. The operator makes the cluster's token.
#   kubectl create configmap tilewright-job --from-file=job.toml=conf/nightly.toml
#   kubectl create secret generic tilewright-store --from-env-file=store.env   # AWS_* and MLFLOW_* variables
#   kubectl apply -f infra/rayjob.yaml
# Set the images and the bucket first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tilewright
spec:
  entrypoint: >-
    tilewright tune /job/job.toml --target llvm --target cuda --address auto --store s3://YOUR-BUCKET/tilewright
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"  # the driver runs here, and nothing is timed here
        disable-usage-stats: "true"
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: head
              image: YOUR-REGISTRY/tilewright:cpu
              envFrom:  # only the driver writes, so only the head has the store's keys
                - secretRef:
                    name: tilewright-store
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: job, mountPath: /job, readOnly: true}
          volumes:
            - name: job
              configMap:
                name: tilewright-job
    workerGroupSpecs:
      # Whole CPUs, with requests equal to limits: under the static CPU manager policy the pod owns its cores.
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 16
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: worker
                image: YOUR-REGISTRY/tilewright:cpu
                resources:
                  requests: {cpu: "8", memory: 16Gi}
                  limits: {cpu: "8", memory: 16Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: YOUR-REGISTRY/tilewright:cuda
                resources:
                  requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
