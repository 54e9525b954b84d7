//! Writing a node's mark, wherever that is kept.

use super::{OnCluster, StepResult, misplanned, retry};
use kedge_model::MarkStep;
use kedge_model::{AnyMark, ConfigRollout, Edit, Mark, MarkLocation, NodeAt};

impl OnCluster<'_> {
    pub(super) async fn run_on_marks(&self, step: &MarkStep) -> StepResult {
        match step {
            MarkStep::Edit { edit, .. } => self.edit(edit).await,
            MarkStep::Record {
                edits,
                purpose,
                pulls,
                snapshot_from,
            } => {
                self.pull_all(pulls).await?;
                let versions = format!("{} {}", self.cluster.kubernetes, self.cluster.contract);
                self.snapshot_before(*snapshot_from, &[purpose, &versions])
                    .await?;
                self.edit_all(edits).await
            }
            MarkStep::Forget { name, node } => self.forget(name, node.as_ref()).await,
            MarkStep::Adopt {
                snapshot_from,
                entries,
                metal,
                vms,
            } => {
                self.snapshot_before(Some(*snapshot_from), &["adoption"])
                    .await?;
                self.adopt(entries, metal, vms).await
            }
            MarkStep::UnmarkInKubernetes {
                server,
                components,
                metal,
            } => self.unmark(*server, components, metal).await,
        }
    }

    pub(super) async fn edit(&self, edit: &Edit) -> StepResult {
        match (&edit.location, &edit.mark) {
            (MarkLocation::Metal(node), Some(AnyMark::Node(mark))) => {
                self.mark_metal(mark, node.as_ref()).await
            }
            (MarkLocation::Journal, Some(AnyMark::Node(mark))) => {
                let rollout = ConfigRollout {
                    unverified: mark.unverified.clone(),
                    halt: mark.halt.clone(),
                };
                self.journal
                    .set_config_rollout(self.cluster, &mark.node, rollout);
                Ok(())
            }
            (MarkLocation::Vm(_), _) => self.proxmox()?.edit(edit).await,
            (MarkLocation::Metal(_) | MarkLocation::Journal, None | Some(AnyMark::Plain(_))) => {
                Err(misplanned("node's mark"))
            }
        }
    }

    pub(super) async fn edit_all(&self, edits: &[Edit]) -> StepResult {
        for edit in edits {
            self.edit(edit).await?;
        }
        Ok(())
    }

    async fn mark_metal(&self, mark: &Mark, node: Option<&NodeAt>) -> StepResult {
        let newer = Mark {
            serial: mark.next_serial(),
            ..mark.clone()
        };
        self.journal
            .amend_metal(self.cluster, |marks| match marks.get(&mark.node) {
                Some(stored) if stored.serial > mark.serial => {
                    Err(retry("the node's mark has changed"))
                }
                _ => {
                    marks.insert(mark.node.clone(), newer.clone());
                    Ok(())
                }
            })?;
        let Some(node) = node else { return Ok(()) };
        Ok(self
            .clients
            .kubernetes
            .at(node.server)
            .mark_node(&node.name, Some(&newer))
            .await?)
    }

    pub(super) async fn forget(&self, name: &str, node: Option<&NodeAt>) -> StepResult {
        if let Some(node) = node {
            self.clients
                .kubernetes
                .at(node.server)
                .delete_node(&node.name)
                .await?;
        }
        self.journal
            .amend_metal(self.cluster, |marks| drop(marks.remove(name)));
        Ok(())
    }
}
