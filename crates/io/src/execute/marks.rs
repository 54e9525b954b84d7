//! Writing a node's mark, wherever that is kept.

use super::{OnCluster, StepResult, retry};
use kedge_model::{AnyMark, ConfigRollout, Edit, Mark, MarkLocation, NodeAt};

impl OnCluster<'_> {
    pub(super) async fn edit(&self, edit: &Edit) -> StepResult {
        match (&edit.location, &edit.mark) {
            (MarkLocation::Metal(node), Some(AnyMark::Node(mark))) => self.mark_metal(mark, node.as_ref()).await,
            (MarkLocation::Journal, Some(AnyMark::Node(mark))) => {
                let rollout = ConfigRollout { unverified: mark.unverified.clone(), halt: mark.halt.clone() };
                self.journal.set_config_rollout(self.cluster, &mark.node, rollout);
                Ok(())
            }
            _ => self.proxmox().edit(edit).await,
        }
    }

    pub(super) async fn edit_all(&self, edits: &[Edit]) -> StepResult {
        for edit in edits {
            self.edit(edit).await?;
        }
        Ok(())
    }

    async fn mark_metal(&self, mark: &Mark, node: Option<&NodeAt>) -> StepResult {
        let newer = Mark { serial: mark.next_serial(), ..mark.clone() };
        self.journal.amend_metal(self.cluster, |marks| match marks.get(&mark.node) {
            Some(stored) if stored.serial > mark.serial => Err(retry("the node's mark has changed")),
            _ => {
                marks.insert(mark.node.clone(), newer.clone());
                Ok(())
            }
        })?;
        let Some(node) = node else { return Ok(()) };
        Ok(self.clients.kubernetes.at(node.server).mark_node(&node.name, Some(&newer)).await?)
    }

    pub(super) async fn forget(&self, name: &str, node: Option<&NodeAt>) -> StepResult {
        if let Some(node) = node {
            self.clients.kubernetes.at(node.server).delete_node(&node.name).await?;
        }
        self.journal.amend_metal(self.cluster, |marks| drop(marks.remove(name)));
        Ok(())
    }
}
