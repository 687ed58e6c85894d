# A cluster for the Dask operator. Prefix the image with the registry that you pushed it to, and put the workers' AWS_*
# variables in the secret `hopool-storage`. The operator runs the pods in Deployments, which always restart them.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: hopool
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: hopool:0.2.0
          args: [dask, scheduler, --port, "8786", --dashboard-address, ":8787"]
          ports:
            - { name: tcp-comm, containerPort: 8786, protocol: TCP }
            - { name: http-dashboard, containerPort: 8787, protocol: TCP }
          readinessProbe:
            httpGet: { port: http-dashboard, path: /health }
          resources:
            requests: { cpu: "1", memory: 1Gi }
    service:
      type: ClusterIP
      selector: { dask.org/cluster-name: hopool, dask.org/component: scheduler }
      ports:
        - { name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP }
        - { name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP }
  worker:
    replicas: 8
    spec:
      containers:
        - name: worker
          image: hopool:0.2.0
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 4GB, --no-dashboard]
          envFrom:
            - secretRef: { name: hopool-storage }
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 4Gi } # Add `nvidia.com/gpu: 1` for an image that was built with EXTRA=pretrained.
---
# A connection to the scheduler can run code, so allow ingress only from cluster pods, clients and the operator.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hopool
spec:
  podSelector:
    matchLabels: { dask.org/cluster-name: hopool }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { dask.org/cluster-name: hopool }
        - podSelector:
            matchLabels: { hopool-client: "true" }
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: dask-operator }
