package main

import (
	"github.com/siderolabs/talos/pkg/machinery/api/machine"
	"github.com/siderolabs/talos/pkg/machinery/compatibility"
	"github.com/siderolabs/talos/pkg/machinery/constants"
)

func etcdVersion(struct{}) (string, error) {
	return constants.DefaultEtcdVersion, nil
}

func supports(in struct{ Talos, Kubernetes string }) (bool, error) {
	talos, err := compatibility.ParseTalosVersion(&machine.VersionInfo{Tag: in.Talos})
	if err != nil {
		return false, err
	}
	kubernetes, err := compatibility.ParseKubernetesVersion(in.Kubernetes)
	if err != nil {
		return false, err
	}
	return kubernetes.SupportedWith(talos) == nil, nil
}

// upgrades tells whether the installer of one version accepts a node that runs another.
func upgrades(in struct{ From, To string }) (bool, error) {
	from, err := compatibility.ParseTalosVersion(&machine.VersionInfo{Tag: in.From})
	if err != nil {
		return false, err
	}
	to, err := compatibility.ParseTalosVersion(&machine.VersionInfo{Tag: in.To})
	if err != nil {
		return false, err
	}
	return to.UpgradeableFrom(from) == nil, nil
}
