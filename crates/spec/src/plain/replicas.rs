//! What sets one replica apart from the first.

use ipnet::{IpAdd, IpNet};

use crate::guest::Layers;
use kedge_base::problem::Problem;
use kedge_model::{Settings, family};

pub fn count_up(settings: &mut Settings, offset: u32, layers: &Layers) -> Result<(), Problem> {
    for (key, value) in settings.iter_mut().filter(|_| offset > 0) {
        let slot = key.replace("ipconfig", "net");
        let problem = |message: String| layers.problem(&["nics", &slot], message);
        if family(key) == "net" && value.get("macaddr").is_some() {
            return Err(problem("replicas cannot share a `mac`".into()));
        }
        for field in ["ip", "ip6"]
            .into_iter()
            .filter(|_| family(key) == "ipconfig")
        {
            let Some(first) = value.get(field).and_then(|it| it.parse::<IpNet>().ok()) else {
                continue;
            };
            let own: std::net::IpAddr = match first {
                IpNet::V4(net) => net.addr().saturating_add(offset).into(),
                IpNet::V6(net) => net.addr().saturating_add(u128::from(offset)).into(),
            };
            let is_gateway = ["gw", "gw6"]
                .map(|it| value.get(it))
                .contains(&Some(&own.to_string()));
            if own >= first.broadcast() || is_gateway {
                let number = offset + 1;
                return Err(problem(format!(
                    "replica {number} would get {own}, which is no free address of {}",
                    first.trunc()
                )));
            }
            *value = value
                .clone()
                .with(field, format!("{own}/{}", first.prefix_len()));
        }
    }
    Ok(())
}
