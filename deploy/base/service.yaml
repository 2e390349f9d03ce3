apiVersion: v1
kind: Service
metadata:
  name: inferlane
spec:
  selector: {app.kubernetes.io/name: inferlane}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: grpc}
