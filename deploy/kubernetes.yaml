# kubectl create secret generic quantwire --from-literal=api-key=...
# kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: quantwire}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}} # A surge would wait for a spare GPU.
  selector: {matchLabels: {app: quantwire}}
  template:
    metadata: {labels: {app: quantwire}}
    spec:
      enableServiceLinks: false # Otherwise the Service below would set QUANTWIRE_PORT to a URL.
      terminationGracePeriodSeconds: 40
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: quantwire
          image: quantwire:local # The image, as pushed to your registry.
          env:
            - {name: QUANTWIRE_DEVICE, value: cuda}
            - {name: QUANTWIRE_API_KEY, valueFrom: {secretKeyRef: {name: quantwire, key: api-key}}}
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: quantwire}
spec:
  selector: {app: quantwire}
  ports: [{port: 8000, targetPort: http}]
