apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
name: guildry
nodes:
  - role: control-plane
    kubeadmConfigPatches:
      # As on the bare node, so that the autoscaling tests take the same time on both.
      - |
        kind: ClusterConfiguration
        controllerManager:
          extraArgs:
            horizontal-pod-autoscaler-sync-period: 5s
