//! Steps on etcd, through Talos.

use std::fmt;
use std::net::Ipv4Addr;

use crate::{Edit, Preconditions};

#[derive(Debug, Clone)]
pub enum EtcdStep {
    /// With `recover`, etcd starts from the snapshot that the person chose.
    Bootstrap {
        edit: Box<Edit>,
        node: Ipv4Addr,
        others: Vec<Ipv4Addr>,
        recover: bool,
    },
    /// A scheduled one, from the first of these that has a healthy etcd.
    Snapshot {
        from: Vec<Ipv4Addr>,
    },
    /// After a snapshot. The member answers nothing meanwhile.
    Defragment(Preconditions),
    DisarmAlarm {
        through: Ipv4Addr,
    },
    LeaveEtcd(Preconditions),
    RemoveEtcdMember {
        through: Ipv4Addr,
        id: u64,
        voters: Vec<Ipv4Addr>,
    },
}

impl fmt::Display for EtcdStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bootstrap { recover: true, .. } => write!(f, "recover etcd from the snapshot"),
            Self::Bootstrap { .. } => write!(f, "bootstrap etcd"),
            Self::Snapshot { .. } => write!(f, "snapshot etcd"),
            Self::Defragment(Preconditions { node, .. }) => {
                write!(f, "defragment the member on {node}")
            }
            Self::DisarmAlarm { .. } => write!(f, "clear the alarm"),
            Self::LeaveEtcd(_) => write!(f, "leave etcd"),
            Self::RemoveEtcdMember { .. } => write!(f, "remove the etcd member"),
        }
    }
}
