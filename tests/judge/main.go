// The judge lets kedge's interop tests put questions to Talos's own library. It is built once for
// each Talos minor, reads a JSON request a line, and answers each with a line. The tests, in
// tests/suite/interop/judge, decide what is right.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
)

type request struct {
	Question  string          `json:"question"`
	Arguments json.RawMessage `json:"arguments"`
}

type reply struct {
	Answer  any    `json:"answer"`
	Refusal string `json:"refusal,omitempty"`
}

var questions = map[string]func(json.RawMessage) (any, error){
	"generate":    handle(generateConfig),
	"patch":       handle(patchConfig),
	"validate":    handle(validateConfig),
	"conflicts":   handle(conflicts),
	"schema":      handle(describeKinds),
	"supports":    handle(supports),
	"upgrades":    handle(upgrades),
	"etcd":        handle(etcdVersion),
	"messages":    handle(compareMessages),
	"method":      handle(describeMethod),
	"serve":       handle(serveResources),
	"spec":        handle(readSpec),
	"call":        handle(call),
	"live-config": handle(liveConfig),
}

// handle ends the program on a malformed request, so that no test takes it for Talos's refusal.
func handle[A, R any](answer func(A) (R, error)) func(json.RawMessage) (any, error) {
	return func(raw json.RawMessage) (result any, err error) {
		var arguments A
		if err := json.Unmarshal(raw, &arguments); err != nil {
			log.Fatal(err)
		}
		// The library panics on some odd patches.
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("panic: %v", cause)
			}
		}()
		return answer(arguments)
	}
}

func main() {
	requests := json.NewDecoder(os.Stdin)
	replies := json.NewEncoder(os.Stdout)
	for {
		var next request
		if err := requests.Decode(&next); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			log.Fatal(err)
		}
		ask, ok := questions[next.Question]
		if !ok {
			log.Fatalf("unknown question %q", next.Question)
		}
		answer, err := ask(next.Arguments)
		result := reply{Answer: answer}
		if err != nil {
			result = reply{Refusal: err.Error()}
		}
		if err := replies.Encode(result); err != nil {
			log.Fatal(err)
		}
	}
}
