//! Whether one node is healthy, and if not, why.

use std::time::Duration;

use kedge_machineconfig::KubeComponent;
use kedge_model::{Action, HaState, LocalEtcd, Machine, Seen, Stage, TalosState, Unhealthy};

use crate::node::ManagedNode;
use crate::view::ClusterView;

const CERTIFICATE_CHANGE: Duration = Duration::from_secs(60);

impl ClusterView<'_> {
    /// As far as the node itself can tell, which needs no Kubernetes.
    pub fn talos_health(&self, node: &ManagedNode) -> Result<(), Unhealthy> {
        own_health(node, self.has_cni)
    }

    /// Both Talos and Kubernetes must say that the node's present boot works.
    pub fn confirmed_health(&self, node: &ManagedNode) -> Result<(), Unhealthy> {
        let name = || node.name().to_owned();
        self.talos_health(node)?;
        if let Seen::Unknown(why) = &self.observed.kubernetes {
            return Err(Unhealthy::KubernetesUnreadable(why.message.clone()));
        }
        // HA takes some seconds over a stop, in which the node's claim must not end.
        if node.mark.claim.is_some() && node.ha.is_some_and(|ha| ha.state == HaState::Stopped) {
            return Err(Unhealthy::AboutToStop(name()));
        }
        let kube = node.kube.ok_or_else(|| Unhealthy::NotRegistered(name()))?;
        if !kube.ready
            || node
                .talos()
                .is_some_and(|talos| talos.boot_id != kube.boot_id)
        {
            return Err(Unhealthy::NotReady(name()));
        }
        match KubeComponent::ALL
            .into_iter()
            .find(|component| !self.runs(node, *component))
        {
            Some(component) => Err(Unhealthy::NotAtItsVersion {
                component,
                node: name(),
            }),
            None => Ok(()),
        }
    }

    /// Only what is known to be wrong counts: Kubernetes is asked where it answers, and for
    /// readiness with `needs_ready`.
    pub fn known_health(&self, node: &ManagedNode, needs_ready: bool) -> Result<(), Unhealthy> {
        let name = || node.name().to_owned();
        own_health(node, needs_ready)?;
        if self.kubernetes().is_none() {
            return Ok(());
        }
        match node.kube {
            None => Err(Unhealthy::NoNodeObject(name())),
            Some(kube) if kube.is_unreachable => Err(Unhealthy::KubeletNotReporting(name())),
            Some(kube) if needs_ready && !kube.ready => Err(Unhealthy::NotReady(name())),
            Some(_) => Ok(()),
        }
    }

    pub fn is_known_unhealthy(&self, node: &ManagedNode) -> bool {
        self.known_health(node, self.has_cni).is_err()
    }

    /// Whatever its new config restarts must have been seen to run with that config.
    pub fn health_on_new_config(&self, node: &ManagedNode) -> Result<(), Unhealthy> {
        let name = || node.name().to_owned();
        self.known_health(
            node,
            node.mark
                .unverified
                .as_ref()
                .is_some_and(|unverified| unverified.needs_ready),
        )?;
        let (kubernetes, kube) = match (&self.observed.kubernetes, node.kube) {
            (Seen::Known(kubernetes), Some(kube)) => (kubernetes, kube),
            (Seen::Unknown(why), _) => {
                return Err(Unhealthy::KubernetesUnreadable(why.message.clone()));
            }
            _ => return Err(Unhealthy::KubernetesNotAsked),
        };
        let restarts = match node.talos().map(|talos| &talos.restarts) {
            Some(Seen::Known(restarts)) => restarts,
            Some(Seen::Unknown(why)) => {
                return Err(Unhealthy::ServicesUnreadable {
                    node: name(),
                    why: why.message.clone(),
                });
            }
            _ => return Err(Unhealthy::ServicesNotRead(name())),
        };
        if restarts.is_kubelet_outdated {
            return Err(Unhealthy::KubeletNotRestarted(name()));
        }
        for (&component, versions) in &restarts.static_pods {
            let mut pods = kubernetes.static_pods.iter();
            match pods.find(|pod| {
                pod.node == kube.name && pod.component == component && pod.versions == *versions
            }) {
                None => {
                    return Err(Unhealthy::PodNotRestarted {
                        component,
                        node: name(),
                    });
                }
                Some(pod) if !pod.ready => {
                    return Err(Unhealthy::PodNotReady {
                        component,
                        node: name(),
                    });
                }
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// Whether one of Kubernetes' own programs runs as the node's config says.
    pub fn runs(&self, node: &ManagedNode, component: KubeComponent) -> bool {
        let (Some(talos), Some(kube), Some(kubernetes)) =
            (node.talos(), node.kube, self.kubernetes())
        else {
            return false;
        };
        match (component, talos.config.parsed.component_version(component)) {
            (KubeComponent::Proxy, _) | (_, None) => true,
            (KubeComponent::Kubelet, version) => kube.ready && kube.kubelet == version,
            _ if !node.is_control_plane() => true,
            (_, version) => (kubernetes.static_pods.iter()).any(|pod| {
                pod.node == kube.name
                    && pod.component == component
                    && pod.ready
                    && pod.version == version
            }),
        }
    }

    /// It has just been given its first config, and may still show the certificate of maintenance
    /// mode.
    pub fn is_changing_certificate(&self, node: &ManagedNode) -> bool {
        let key = (node.object(), Action::Configure);
        let is_under_way = self
            .context
            .progress
            .get(&key)
            .is_some_and(|progress| progress.under_way);
        is_under_way || self.context.stepped_within(&key, CERTIFICATE_CHANGE)
    }

    /// Known to be out of service, as opposed to merely unconfirmed.
    pub fn is_down(&self, node: &ManagedNode) -> bool {
        self.talos_health(node).is_err() || node.kube.is_some_and(|kube| !kube.ready)
    }
}

/// What its boot waits for, if it has got as far as its services.
pub fn pending_services(talos: &TalosState) -> Option<String> {
    let services: Vec<_> = talos
        .pending_services
        .iter()
        .map(ToString::to_string)
        .collect();
    (!services.is_empty()).then(|| services.join(", "))
}

fn own_health(node: &ManagedNode, needs_ready: bool) -> Result<(), Unhealthy> {
    let name = || node.name().to_owned();
    let talos = match node.machine {
        None => return Err(Unhealthy::VmStopped(name())),
        Some(Machine::Unreachable(why)) => {
            return Err(Unhealthy::Unreachable {
                node: name(),
                why: why.message.clone(),
            });
        }
        Some(Machine::Maintenance { .. }) => return Err(Unhealthy::InMaintenanceMode(name())),
        Some(Machine::Foreign) => return Err(Unhealthy::OfAnotherCluster(node.address())),
        Some(Machine::Configured(talos)) => talos,
    };
    match talos.etcd.known() {
        Some(LocalEtcd::Unhealthy(why)) => {
            return Err(Unhealthy::EtcdUnhealthy {
                node: name(),
                why: why.clone(),
            });
        }
        Some(LocalEtcd::Healthy { learner: true, .. }) => {
            return Err(Unhealthy::EtcdLearner(name()));
        }
        _ => {}
    }
    if let Some(services) = pending_services(talos) {
        return Err(Unhealthy::ServicesPending {
            node: name(),
            services,
        });
    }
    if talos.stage != Stage::Running {
        return Err(Unhealthy::NotRunning {
            node: name(),
            stage: talos.stage.clone(),
        });
    }
    if node.is_control_plane() && talos.etcd.known().is_none() {
        return Err(Unhealthy::EtcdNotRunning(name()));
    }
    let unmet = talos
        .unmet
        .iter()
        .filter(|condition| needs_ready || !condition.is_node_ready());
    let unmet: Vec<_> = unmet
        .map(|condition| format!("{}: {}", condition.name, condition.reason))
        .collect();
    if !unmet.is_empty() {
        return Err(Unhealthy::ConditionsUnmet {
            node: name(),
            conditions: unmet.join("; "),
        });
    }
    Ok(())
}
