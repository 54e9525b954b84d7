//! Whether the tool that an object names as its manager is still at work.

use kube::api::ListParams;
use serde_json::Value;

use super::{Error, Server};
use kedge_model::{FluxKind, ManagedBy};

impl Server {
    /// A tool whose kinds this cluster does not serve may be running in another.
    pub async fn may_be_at_work(&self, manager: &ManagedBy) -> Result<bool, Error> {
        Ok(match manager {
            ManagedBy::ArgoCd { application } => {
                // One outside Argo CD's own namespace is called `NAMESPACE_NAME`.
                let name = application.rsplit('_').next().unwrap_or_default();
                let found = self.named("argoproj.io", "Application", name).await?;
                found.is_none_or(|found| !found.is_empty())
            }
            ManagedBy::Flux {
                kind,
                namespace,
                name,
            } => {
                let (group, kind) = match kind {
                    FluxKind::Kustomization => ("kustomize.toolkit.fluxcd.io", "Kustomization"),
                    FluxKind::HelmRelease => ("helm.toolkit.fluxcd.io", "HelmRelease"),
                };
                let is_active = |it: &Value| {
                    it["metadata"]["namespace"] == *namespace && it["spec"]["suspend"] != true
                };
                let found = self.named(group, kind, name).await?;
                found.is_none_or(|found| found.iter().any(is_active))
            }
            ManagedBy::Release { namespace, name } => {
                let latest = self.revisions(namespace, name).await?.pop();
                latest.is_some_and(|latest| latest.is_installed())
            }
            _ => false,
        })
    }

    /// In any namespace. None if the kind is not served.
    async fn named(
        &self,
        group: &str,
        kind: &str,
        name: &str,
    ) -> Result<Option<Vec<Value>>, Error> {
        let Some(collection) = self.served_in_group(group, kind).await? else {
            return Ok(None);
        };
        // The name is anyone's text, and must not break the selector.
        if name.contains([',', '=', '\\', '!']) {
            return Ok(Some(Vec::new()));
        }
        let selector = ListParams::default().fields(&format!("metadata.name={name}"));
        super::ignore_not_found(self.list(collection.request(None), selector).await)
    }
}
