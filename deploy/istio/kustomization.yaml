apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
  - routing.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: inferlane
      spec:
        template:
          metadata:
            labels: {sidecar.istio.io/inject: "true"}
            annotations:
              # The sidecar must outlive the server's last answer.
              proxy.istio.io/config: "{terminationDrainDuration: 42s}"
