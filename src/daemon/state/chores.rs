//! The reboots and replacements that people ask the daemon for.

use super::State;
use crate::orders::Request;
use kedge_base::problem::Problem;
use kedge_model::{EventKind, Orders};

impl State {
    pub fn order(&mut self, request: &Request) -> Result<(), Problem> {
        let mut orders = self.operator_state.orders.clone();
        let nodes = request.carry_into(&mut orders, &*self.desired()?)?;
        self.check_leads()?;
        let event = EventKind::Ordered {
            chore: request.chore,
            nodes,
            cancelled: request.cancels,
        };
        self.update_operator_state(Some(event), |operator_state| operator_state.orders = orders);
        Ok(())
    }

    /// An order ends when it is done or its node has left Git. A standby drops them all, since it
    /// would carry them out at some takeover long after.
    pub(super) fn follow_orders(&mut self) {
        let Some(applied) = &self.git_state.applied else {
            return;
        };
        if self.operator_state.orders.is_empty() {
            return;
        }
        let mut orders = self.operator_state.orders.clone();
        for (_, report, is_fresh) in self.workers.reports() {
            if let Some(report) = report.filter(|_| is_fresh) {
                orders.follow(&report.orders);
            }
        }
        let declared = crate::orders::names(&applied.desired);
        orders.0.retain(|node, _| declared.contains(node.as_str()));
        if self.leadership.leases.is_other_leader_at_work() {
            for (node, order) in std::mem::take(&mut orders).0 {
                let event = EventKind::Ordered {
                    chore: order.chore,
                    nodes: vec![node],
                    cancelled: true,
                };
                self.emit(None, event);
            }
        }
        self.set_orders(orders);
    }

    fn set_orders(&mut self, orders: Orders) {
        if orders != self.operator_state.orders {
            self.update_operator_state(None, |operator_state| operator_state.orders = orders);
        }
    }
}
