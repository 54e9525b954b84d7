//! A node's system services.

use kedge_base::Time;
use kedge_model::{PendingService, ServiceState, Stage};
use kedge_sys::wire::machine::{ServiceInfo, ServiceListResponse};

use super::{Error, Kind, NodeClient, only, without_values};

impl NodeClient<'_> {
    pub(super) async fn services(&self) -> Result<Vec<ServiceInfo>, Error> {
        let reply: ServiceListResponse = self
            .unary(Kind::Read, "/machine.MachineService/ServiceList", ())
            .await?;
        Ok(only(reply.messages, "ServiceList")?.services)
    }

    /// Those that are not up. A boot ends only when there is none.
    pub async fn pending_services(&self) -> Result<Vec<PendingService>, Error> {
        Ok(self
            .services()
            .await?
            .into_iter()
            .filter_map(pending)
            .collect())
    }

    /// Its boot has ended, or waits only for the guest agent.
    pub async fn is_up(&self) -> Result<bool, Error> {
        Ok(match self.status().await?.0 {
            Stage::Running => true,
            Stage::Booting => {
                matches!(&self.pending_services().await?[..], [only] if only.waits_for_agent_port())
            }
            _ => false,
        })
    }

    /// When a service last reported that it runs.
    pub(super) async fn started(&self, service: &str) -> Result<Option<Time>, Error> {
        let services = self.services().await?;
        let events = services
            .into_iter()
            .filter(|info| info.id == service)
            .filter_map(|info| info.events)
            .flat_map(|list| list.events);
        Ok(events
            .filter(|event| event.state == "Running")
            .filter_map(|event| super::resources::time(event.ts?))
            .max())
    }
}

fn pending(service: ServiceInfo) -> Option<PendingService> {
    // A service without a health check stays `unknown`.
    let is_unhealthy = service
        .health
        .is_some_and(|health| !health.unknown && !health.healthy);
    let last_event = service.events.and_then(|mut list| list.events.pop());
    let message = last_event.map(|event| event.msg).unwrap_or_default();
    let state = match service.state.as_str() {
        "Running" if is_unhealthy => ServiceState::Unhealthy,
        "Running" | "Finished" | "Skipped" => return None,
        "Waiting" => ServiceState::Waiting,
        "Failed" if message.contains("failed to build initial etcd cluster") => {
            ServiceState::JoinTimedOut
        }
        "Failed" => ServiceState::Failed(without_values(&message)),
        _ => ServiceState::Starting,
    };
    Some(PendingService {
        name: service.id,
        state,
    })
}
