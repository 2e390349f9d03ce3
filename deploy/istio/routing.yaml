# A proxy cannot read a request's sequence_id, so a client repeats it in the header x-sequence-id.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  name: inferlane
spec:
  host: inferlane
  subsets:
    - name: any
      labels: {app.kubernetes.io/name: inferlane}
      trafficPolicy:
        loadBalancer: {simple: LEAST_REQUEST}
    - name: by-sequence
      labels: {app.kubernetes.io/name: inferlane}
      trafficPolicy:
        loadBalancer:
          consistentHash: {httpHeaderName: x-sequence-id}
---
apiVersion: networking.istio.io/v1
kind: VirtualService
metadata:
  name: inferlane
spec:
  hosts: [inferlane]
  http:
    - name: sequences
      match:
        - headers:
            x-sequence-id: {regex: .+}
      route:
        - destination: {host: inferlane, subset: by-sequence}
      retries: {attempts: 0} # no other replica has the sequence's state
    - name: others
      route:
        - destination: {host: inferlane, subset: any}
      retries: {attempts: 2, retryOn: "connect-failure,refused-stream,unavailable,503"}
