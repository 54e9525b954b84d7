package main

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/cosi-project/runtime/pkg/safe"
	"github.com/siderolabs/talos/pkg/machinery/client"
	clientconfig "github.com/siderolabs/talos/pkg/machinery/client/config"
	"github.com/siderolabs/talos/pkg/machinery/config/generate/secrets"
	"github.com/siderolabs/talos/pkg/machinery/resources/config"
	"github.com/siderolabs/talos/pkg/machinery/role"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/dynamicpb"
)

type target struct {
	Endpoint string
	// Node, if set, is reached through the endpoint.
	Node string
	// Secrets is the path of the cluster's bundle. Without it, the node is in maintenance mode.
	Secrets string
}

func (t target) credentials() (client.OptionFunc, error) {
	if t.Secrets == "" {
		return client.WithTLSConfig(&tls.Config{InsecureSkipVerify: true}), nil
	}
	bundle, err := secrets.LoadBundle(t.Secrets)
	if err != nil {
		return nil, err
	}
	admin, err := bundle.GenerateTalosAPIClientCertificate(role.MakeSet(role.Admin))
	if err != nil {
		return nil, err
	}
	return client.WithConfig(clientconfig.NewConfig("judge", []string{t.Endpoint}, bundle.Certs.OS.Crt, admin)), nil
}

func withClient[R any](t target, use func(context.Context, *client.Client) (R, error)) (R, error) {
	var none R
	credentials, err := t.credentials()
	if err != nil {
		return none, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	talos, err := client.New(ctx, credentials, client.WithEndpoints(t.Endpoint))
	if err != nil {
		return none, err
	}
	defer talos.Close()
	if t.Node != "" {
		ctx = client.WithNode(ctx, t.Node)
	}
	return use(ctx, talos)
}

type invocation struct {
	target
	Method  string
	Request json.RawMessage
}

// call sends one request through Talos's client, and gathers the replies. Both are in protobuf's
// JSON form, and go through the real descriptors.
func call(in invocation) ([]json.RawMessage, error) {
	method, err := findMethod(in.Method)
	if err != nil {
		return nil, err
	}
	request := dynamicpb.NewMessage(method.Input())
	if err := protojson.Unmarshal(in.Request, request); err != nil {
		return nil, err
	}
	return withClient(in.target, func(ctx context.Context, talos *client.Client) ([]json.RawMessage, error) {
		stream, err := talos.Conn().NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, in.Method)
		if err != nil {
			return nil, err
		}
		// After io.EOF, the reason is in the reply.
		if err := stream.SendMsg(request); err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		if err := stream.CloseSend(); err != nil {
			return nil, err
		}
		replies := []json.RawMessage{}
		for {
			reply := dynamicpb.NewMessage(method.Output())
			if err := stream.RecvMsg(reply); errors.Is(err, io.EOF) {
				return replies, nil
			} else if err != nil {
				return nil, err
			}
			text, err := protojson.Marshal(reply)
			if err != nil {
				return nil, err
			}
			replies = append(replies, text)
		}
	})
}

// liveConfig reads a node's config through the typed COSI client, which also parses it.
func liveConfig(t target) (string, error) {
	return withClient(t, func(ctx context.Context, talos *client.Client) (string, error) {
		live, err := safe.StateGetByID[*config.MachineConfig](ctx, talos.COSI, config.ActiveID)
		if err != nil {
			return "", err
		}
		text, err := live.Provider().Bytes()
		return string(text), err
	})
}
