//! What a random schedule is made of: commits, hand edits, orders, faults and restarts.

use kedge_model::{Chore, Role};
use kedge_sim::guests::Service;
use kedge_sim::{Fault, GuestFault, TaskKind};
use rand::RngExt;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;

use super::rollouts::NEEDS_REBOOT;

const PRIVILEGES: [&str; 5] = [
    "VM.Config.Options",
    "VM.PowerMgmt",
    "VM.Audit",
    "VM.Allocate",
    "Sys.Console",
];

#[derive(Debug, Clone)]
pub enum Move {
    BumpTalos,
    BumpKubernetes,
    ChangeMemory,
    Patch(&'static str),
    BadPatch(Service),
    /// A flag for the kubelet, which restarts it.
    KubeletFlag,
    AddNode(Role),
    RemoveNode(String),
    /// Declares again the node that was removed last.
    RevertRemoval,
    /// A window that opens in so many minutes, for five.
    Window(u32),
    AskForApprovals,
    /// Adds the components, changes one, or removes one, whichever is next.
    Components,
    /// The same for a plain VM.
    PlainVm,
    /// Lists this host under `maintenance`, or takes it off.
    Maintenance(String),
    ChangeStorage,
    /// A replacement still needs its approval.
    Order(Chore, String),
    Cancel(Chore, String),
    RebootCluster,
    /// Turns repair on, and has a worker hang.
    Hang(String),
    /// Makes the template two versions old.
    BumpTalosTwice,
    /// Takes back every commit of the schedule but those that added or removed a node.
    Revert,
    /// Declares a VM with secret user data, gives it a new address, or removes it, whichever is next.
    App,
    /// In what runs only once, so that the VM waits for its replacement.
    ChangeUserData,
    ReplaceApp,
    StopApp,
    /// Lets so many of the tenant's pods be unavailable.
    Budget(u32),
    DeleteRule,
    DeleteHaResource(String),
    Rename(String),
    Stop(String),
    Reboot(String),
    Cordon(String),
    /// Tags a VM `kedge-hold`, or takes the tag off.
    Hold(String),
    BarePod(String),
    BackUp,
    Restore(String),
    Pause,
    Resume,
    /// Sets kedge's clock wrong by so many seconds.
    Skew(i64),
    Fail(Fault),
    Restart {
        keeps_state: bool,
    },
}

impl Move {
    pub fn pick(random: &mut Xoshiro256PlusPlus, nodes: &[String]) -> Self {
        let (node, count) = (
            nodes.choose(random).unwrap().clone(),
            random.random_range(1..6),
        );
        let host = format!("pve{}", random.random_range(1..=3));
        let tasks = [
            TaskKind::Clone,
            TaskKind::Config,
            TaskKind::Start,
            TaskKind::Stop,
            TaskKind::Destroy,
        ];
        let choices = match random.random_range(0..16) {
            0..4 => vec![
                Self::BumpTalos,
                Self::BumpTalos,
                Self::BumpKubernetes,
                Self::ChangeMemory,
                Self::Patch("machine: {sysctls: {vm.swappiness: '7'}}"),
                Self::Patch(NEEDS_REBOOT),
                Self::AddNode(Role::Worker),
                Self::AddNode(Role::ControlPlane),
                Self::RemoveNode(node),
                Self::Revert,
            ],
            4 | 5 => vec![
                Self::DeleteRule,
                Self::DeleteHaResource(node.clone()),
                Self::Rename(node.clone()),
                Self::Stop(node.clone()),
                Self::Reboot(node.clone()),
                Self::Cordon(node),
            ],
            6..9 => Vec::from(
                [
                    Fault::LoseReplies { count },
                    Fault::StaleReads { count: count * 4 },
                    GuestFault::LoseTalosReplies { count }.into(),
                    GuestFault::LoseKubernetesReplies { count }.into(),
                    GuestFault::StaleKubernetesReads { count }.into(),
                    Fault::HostDown { host: host.clone() },
                    Fault::HostUp { host: host.clone() },
                    Fault::ApiUnreachable {
                        host: random.random_bool(0.5).then_some(host),
                    },
                    Fault::QuorumLost,
                    Fault::FailTasks {
                        kind: *tasks.choose(random).unwrap(),
                        count: 1,
                    },
                    GuestFault::NodeUnreachable { node: node.clone() }.into(),
                    GuestFault::UpgradeReverts { node }.into(),
                    Fault::Clear,
                ]
                .map(Self::Fail),
            ),
            9 => vec![Self::Restart {
                keeps_state: random.random_bool(0.5),
            }],
            10 | 11 => vec![
                Self::BadPatch(Service::Etcd),
                Self::BadPatch(Service::Kubelet),
                Self::BadPatch(Service::ApiServer),
                Self::KubeletFlag,
                Self::Components,
                Self::PlainVm,
                Self::RevertRemoval,
            ],
            12 | 13 => vec![
                Self::Pause,
                Self::Resume,
                Self::Resume,
                Self::Window(count * 3 - 3),
                Self::AskForApprovals,
                Self::Hold(node.clone()),
                Self::Fail(Fault::RevokePrivilege {
                    privilege: (*PRIVILEGES.choose(random).unwrap()).into(),
                }),
            ],
            _ => vec![
                Self::BackUp,
                Self::Restore(node.clone()),
                Self::Restore(node.clone()),
                Self::BarePod(node),
                Self::Skew(*[-7200, 0, 90, 7200].choose(random).unwrap()),
            ],
        };
        choices.choose(random).unwrap().clone()
    }

    /// For a site with S3, user data, and workers that go side by side.
    pub fn pick_for_larger_site(random: &mut Xoshiro256PlusPlus) -> Self {
        let grows = |file_mib, in_use_mib| {
            Self::Fail(
                GuestFault::EtcdGrows {
                    file_mib,
                    in_use_mib,
                }
                .into(),
            )
        };
        let choices = [
            Self::BumpTalos,
            Self::BumpTalos,
            Self::ChangeMemory,
            Self::App,
            Self::App,
            Self::ChangeUserData,
            Self::ReplaceApp,
            Self::StopApp,
            Self::Budget(random.random_range(0..3)),
            Self::Fail(Fault::S3Down),
            Self::Fail(Fault::S3ForbidsDeleting),
            grows(900, 300),
            grows(2048, 1200),
        ];
        choices.choose(random).unwrap().clone()
    }

    pub fn pick_chore(random: &mut Xoshiro256PlusPlus, nodes: &[String]) -> Self {
        let node = nodes.choose(random).unwrap().clone();
        match random.random_range(0..12) {
            0 => Self::ChangeStorage,
            1 => Self::BumpTalosTwice,
            2 => Self::Order(Chore::Reboot, node),
            3 => Self::RebootCluster,
            4 | 5 => Self::Order(Chore::Replace, node),
            6 => Self::Cancel(
                *[Chore::Reboot, Chore::Replace].choose(random).unwrap(),
                node,
            ),
            7 => Self::Hang(nodes.last().unwrap().clone()),
            _ => Self::Maintenance(format!("pve{}", random.random_range(1..=3))),
        }
    }
}
