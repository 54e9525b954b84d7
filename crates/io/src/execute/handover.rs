//! Putting marks on what someone else built, and taking them off. Nothing else about an object is
//! written.

use std::net::Ipv4Addr;

use super::{OnCluster, OnProxmox, StepResult, retry};
use kedge_model::{Edit, HaComments, Notes, Settings, VmAt};

impl OnProxmox<'_> {
    /// Each write carries the digest that was observed.
    pub(super) async fn describe(&self, vms: &[(VmAt, Notes)]) -> StepResult {
        for (vm, notes) in vms {
            self.client
                .edit(vm, Some(notes.clone()), &Settings::new(), &[], &[])
                .await?;
        }
        Ok(())
    }

    pub(super) async fn comment(&self, HaComments { rules, resources }: &HaComments) -> StepResult {
        for (name, [old, new]) in rules {
            // One digest covers all rules, so each write needs a fresh one.
            let mut live = self.client.ha_rules().await?.into_iter().flatten();
            let live = live.find(|live| live.name == *name && live.notes == *old);
            self.client
                .comment_on_ha_rule(
                    &live.ok_or_else(|| retry(format!("{name} has changed")))?,
                    new,
                )
                .await?;
        }
        let live = if resources.is_empty() {
            Default::default()
        } else {
            self.client.ha_resources().await?
        };
        for (vmid, [old, new]) in resources {
            live.get(vmid)
                .filter(|live| live.notes == *old)
                .ok_or_else(|| retry("an HA resource has changed"))?;
            self.client.comment_on_ha_resource(*vmid, new).await?;
        }
        Ok(())
    }
}

impl OnCluster<'_> {
    pub(super) async fn adopt(
        &self,
        entries: &HaComments,
        metal: &[Edit],
        vms: &[(VmAt, Notes)],
    ) -> StepResult {
        self.edit_all(metal).await?;
        let Some(proxmox) = &self.proxmox else {
            return Ok(());
        };
        proxmox.comment(entries).await?;
        proxmox.describe(vms).await
    }

    pub(super) async fn unmark(
        &self,
        at: Ipv4Addr,
        components: &[String],
        metal: &[(String, Option<String>)],
    ) -> StepResult {
        let server = self.clients.kubernetes.at(at);
        for component in components {
            server.delete_mark(component).await?;
        }
        for (name, node) in metal {
            if let Some(node) = node {
                server.mark_node(node, None).await?;
            }
            self.journal
                .amend_metal(self.cluster, |marks| drop(marks.remove(name)));
        }
        Ok(())
    }
}
