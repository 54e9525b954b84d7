//! The soft taint on nodes that are yet to roll.

use futures::StreamExt;
use kedge_model::SOFT_TAINT;
use kube::api::GetParams;
use serde_json::{Value, json};

use super::nodes::nodes;
use super::objects::items;
use super::{Error, Server, ignore_not_found};

const AT_ONCE: usize = 8;

/// A Node's taints, with kedge's or without it. None if they are that already.
pub(super) fn taints_with(node: &Value, is_tainted: bool) -> Option<Value> {
    let (own, mut others): (Vec<_>, Vec<_>) = items(&node["spec"]["taints"])
        .cloned()
        .partition(|taint| taint["key"] == SOFT_TAINT);
    if own.is_empty() != is_tainted {
        return None;
    }
    if is_tainted {
        others.push(json!({"key": SOFT_TAINT, "effect": "PreferNoSchedule"}));
    }
    Some(json!((!others.is_empty()).then_some(others)))
}

impl Server {
    pub(super) async fn node(&self, name: &str) -> Result<Value, Error> {
        self.send(nodes().get(name, &GetParams::default())?).await
    }

    /// Tries each, and gives the first error.
    pub(crate) async fn set_soft_taints(
        &self,
        names: &[String],
        is_tainted: bool,
    ) -> Result<(), Error> {
        let writes = Vec::from_iter(
            names
                .iter()
                .map(|name| self.set_soft_taint(name, is_tainted)),
        );
        let outcomes: Vec<_> = futures::stream::iter(writes)
            .buffered(AT_ONCE)
            .collect()
            .await;
        outcomes
            .into_iter()
            .try_for_each(|outcome| ignore_not_found(outcome).map(drop))
    }

    /// Taints are written as one list, so this fails if the Node changes meanwhile.
    async fn set_soft_taint(&self, name: &str, is_tainted: bool) -> Result<(), Error> {
        let node = self.node(name).await?;
        let Some(taints) = taints_with(&node, is_tainted) else {
            return Ok(());
        };
        let metadata = json!({"resourceVersion": node["metadata"]["resourceVersion"]});
        self.patch_node(
            name,
            json!({"metadata": metadata, "spec": {"taints": taints}}),
        )
        .await
    }
}
