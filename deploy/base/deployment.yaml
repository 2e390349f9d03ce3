apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferlane
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: inferlane}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: inferlane}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      terminationGracePeriodSeconds: 45 # above the drain delay plus the exit timeout
      shareProcessNamespace: true # so that what a dead worker leaves behind is reaped
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: inferlane
          image: inferlane
          args:
            - serve
            - /models
            - --drain-delay-secs=10
            - --exit-timeout-secs=30
            - --grpc-max-connection-age=300000 # so that clients find new replicas
            - --log-format=json
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          startupProbe: # the ports open once any download is done
            grpc: {port: 8001, service: inferlane.Live}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            grpc: {port: 8001, service: inferlane.Live}
            timeoutSeconds: 5
          readinessProbe:
            grpc: {port: 8001}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: inferlane-models, readOnly: true}
        - name: tmp
          emptyDir: {}
