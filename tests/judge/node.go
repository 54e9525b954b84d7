package main

import (
	"context"
	"crypto/tls"
	stdx509 "crypto/x509"
	"net"
	"strconv"

	cosi "github.com/cosi-project/runtime/api/v1alpha1"
	"github.com/cosi-project/runtime/pkg/state/protobuf/server"
	"github.com/siderolabs/crypto/x509"
	"github.com/siderolabs/talos/pkg/machinery/api/machine"
	"github.com/siderolabs/talos/pkg/machinery/config/configloader"
	"github.com/siderolabs/talos/pkg/machinery/config/generate/secrets"
	"github.com/siderolabs/talos/pkg/machinery/constants"
	"github.com/siderolabs/talos/pkg/machinery/version"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

type node struct{ Address, Secrets, Config string }

// serveResources starts COSI's own server on the sample resources, until the program ends. As on a
// node, a client needs a certificate from the cluster's CA. It returns the Talos version.
func serveResources(in node) (string, error) {
	loaded, err := configloader.NewFromBytes([]byte(in.Config))
	if err != nil {
		return "", err
	}
	resources := newState()
	for _, sample := range sampleResources(loaded) {
		if err := resources.Create(context.Background(), sample); err != nil {
			return "", err
		}
	}
	settings, err := serverTLS(in)
	if err != nil {
		return "", err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(in.Address, strconv.Itoa(constants.ApidPort)))
	if err != nil {
		return "", err
	}
	api := grpc.NewServer(grpc.Creds(credentials.NewTLS(settings)))
	cosi.RegisterStateServer(api, server.NewState(resources))
	machine.RegisterMachineServiceServer(api, services{})
	go api.Serve(listener)
	return version.Tag, nil
}

func serverTLS(in node) (*tls.Config, error) {
	bundle, err := secrets.LoadBundle(in.Secrets)
	if err != nil {
		return nil, err
	}
	authority, err := x509.NewCertificateAuthorityFromCertificateAndKey(bundle.Certs.OS)
	if err != nil {
		return nil, err
	}
	pair, err := x509.NewKeyPair(authority, x509.IPAddresses([]net.IP{net.ParseIP(in.Address)}))
	if err != nil {
		return nil, err
	}
	clients := stdx509.NewCertPool()
	clients.AddCert(authority.Crt)
	return &tls.Config{
		Certificates: []tls.Certificate{*pair.Certificate},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    clients,
	}, nil
}

// services has a kubelet that has just started.
type services struct {
	machine.UnimplementedMachineServiceServer
}

func (services) ServiceList(context.Context, *emptypb.Empty) (*machine.ServiceListResponse, error) {
	started := &machine.ServiceEvent{State: "Running", Ts: timestamppb.Now()}
	kubelet := &machine.ServiceInfo{
		Id:     "kubelet",
		State:  "Running",
		Events: &machine.ServiceEvents{Events: []*machine.ServiceEvent{started}},
	}
	list := &machine.ServiceList{Services: []*machine.ServiceInfo{kubelet}}
	return &machine.ServiceListResponse{Messages: []*machine.ServiceList{list}}, nil
}
