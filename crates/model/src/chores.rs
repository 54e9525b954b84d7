//! Work on a node that no commit asks for: a person's orders, and repairs.

use std::collections::BTreeMap;
use std::fmt;

use kedge_base::Time;
use serde::{Deserialize, Serialize};

use crate::{Action, Approval, RunOptions};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Chore {
    Reboot,
    Replace,
    Repair,
}

/// A person has asked for a chore on one node.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    pub chore: Chore,
    /// The boot, or the VM, that the chore is to end. None until the node has been read. An order
    /// is for that one alone, so it is never carried out twice.
    pub instance: Option<String>,
    /// It needs no further approval.
    pub is_agreed: bool,
    /// It passes the window.
    pub is_urgent: bool,
}

/// By node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders(pub BTreeMap<String, Order>);

/// What a plan has found out about an order.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum OrderNews {
    IsFor(String),
    Done,
}

/// What repair has tried on a worker, until that has been healthy for a while.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RepairRecord {
    pub power_cycles: u32,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rebuilt: bool,
    /// Of the last try.
    pub at: Time,
}

impl Chore {
    pub fn action(self) -> Action {
        match self {
            Self::Reboot => Action::Reboot,
            Self::Replace => Action::Replace,
            Self::Repair => Action::Repair,
        }
    }

    /// `pods` are those without a controller that would be lost, which no order has named.
    pub fn approval(self, node: &str, instance: &str, pods: &[String]) -> Approval {
        let chore = self.to_string();
        let agreed = [chore.as_str(), node, instance];
        Approval::new(agreed.into_iter().chain(pods.iter().map(String::as_str)))
    }
}

impl fmt::Display for Chore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Orders {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Asking twice is asking once. A fresh VM makes a reboot needless.
    pub fn give(&mut self, node: &str, mut order: Order) {
        match self.0.get(node) {
            Some(earlier) if earlier.chore == order.chore => {
                order.instance = earlier.instance.clone();
                order.is_agreed |= earlier.is_agreed;
                order.is_urgent |= earlier.is_urgent;
            }
            Some(earlier) if earlier.chore == Chore::Replace => return,
            _ => {}
        }
        self.0.insert(node.to_owned(), order);
    }

    pub fn follow(&mut self, news: &BTreeMap<String, OrderNews>) {
        for (node, news) in news {
            match (news, self.0.get_mut(node)) {
                (OrderNews::IsFor(instance), Some(order)) => {
                    order.instance.get_or_insert_with(|| instance.clone());
                }
                (OrderNews::Done, _) => drop(self.0.remove(node)),
                (_, None) => {}
            }
        }
    }

    /// The boot or the VM for which this chore has been ordered.
    pub fn instance(&self, node: &str, chore: Chore) -> Option<&str> {
        let order = self.0.get(node).filter(|order| order.chore == chore)?;
        order.instance.as_deref()
    }
}

impl RunOptions {
    /// An order stands for the approval of its own change, and of no other.
    pub fn with_orders(mut self, orders: &Orders) -> Self {
        for (node, order) in &orders.0 {
            let Some(instance) = &order.instance else {
                continue;
            };
            let id = order.chore.approval(node, instance, &[]).id;
            self.urgent.extend(order.is_urgent.then(|| id.clone()));
            self.approved.extend(order.is_agreed.then_some(id));
        }
        Self {
            orders: orders.clone(),
            ..self
        }
    }
}
