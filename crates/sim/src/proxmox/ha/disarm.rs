//! Disarming HA, which releases every watchdog and stops the manager from acting.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Ha;
use super::manager::{Service, State};
use crate::Pve;
use crate::proxmox::Proxmox;
use crate::proxmox::api::{Call, Reply};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum DisarmMode {
    /// Requests to HA are recorded, and not carried out
    Freeze,
    /// HA's VMs are started and stopped like any other
    Ignore,
}

#[derive(Clone, Copy)]
pub struct Disarm {
    pub mode: DisarmMode,
    /// Every host has released its watchdog.
    is_complete: bool,
}

#[derive(Clone, Copy)]
pub enum Request {
    Arm,
    Disarm(DisarmMode),
}

impl Disarm {
    pub fn state(self) -> &'static str {
        if self.is_complete {
            "disarmed"
        } else {
            "disarming"
        }
    }
}

impl Ha {
    pub fn is_disarmed(&self, mode: DisarmMode) -> bool {
        self.disarm.is_some_and(|disarm| disarm.mode == mode)
    }
}

impl Proxmox {
    pub fn disarm_ha(&mut self, call: &Call) -> Reply {
        let mode = DisarmMode::from_str(call.text("resource-mode"), false)?;
        self.ha.queued_arming = Some(Request::Disarm(mode));
        Ok(Value::Null)
    }

    pub fn arm_ha(&mut self, _: &Call) -> Reply {
        self.ha.queued_arming = Some(Request::Arm);
        Ok(Value::Null)
    }

    pub fn disarm_at_once(&mut self, mode: DisarmMode) -> Result<(), String> {
        if self.version == Pve::V8 {
            return Err("Proxmox VE 8 cannot disarm HA".to_owned());
        }
        if self.ha.master.is_none() {
            let first = self.hosts_up().next().cloned();
            self.ha.master = first;
        }
        self.ha.disarm = Some(Disarm {
            mode,
            is_complete: true,
        });
        self.follow_arming();
        Ok(())
    }

    pub fn arm_at_once(&mut self) {
        self.ha.disarm = None;
    }

    /// The manager's first work in a round. Tells whether it is to do no more.
    pub(super) fn follow_arming(&mut self) -> bool {
        match (self.ha.queued_arming.take(), &mut self.ha.disarm) {
            // Nothing thaws until the hosts have taken their watchdogs again.
            (Some(Request::Arm), _) => {
                self.arm_at_once();
                self.schedule_rounds();
                return true;
            }
            (Some(Request::Disarm(mode)), None) => {
                self.ha.disarm = Some(Disarm {
                    mode,
                    is_complete: false,
                });
                self.schedule_rounds();
            }
            (_, Some(disarm)) => disarm.is_complete = true,
            (None, None) => {}
        }
        let Some(disarm) = &mut self.ha.disarm else {
            return false;
        };
        // What is under way is finished first.
        let is_busy = |service: &Service| {
            matches!(
                service.state,
                State::Migrate | State::Fence | State::Recovery
            )
        };
        if self.ha.services.values().any(is_busy) {
            disarm.is_complete = false;
            return false;
        }
        self.ha.queued.clear();
        if disarm.mode == DisarmMode::Freeze {
            for service in self.ha.services.values_mut() {
                if service.state != State::Error {
                    *service = Service::new(State::Freeze);
                }
            }
        }
        true
    }
}
