// Package driver has what the Go clients share of the commands that clients.py describes.
package driver

import (
	"context"
	"encoding/json"
	"io"
	"log"
	"os"
)

// Settings have the names that Kafka's Java client gives them.
type Settings map[string]string

// Row is a record as it is read and printed.
type Row struct {
	Partition int32       `json:"partition"`
	Offset    int64       `json:"offset"`
	Key       *string     `json:"key"`
	Value     *string     `json:"value"`
	Headers   [][2]string `json:"headers"`
}

// Run runs the command that the arguments name.
func Run(commands map[string]func(topic string, settings Settings)) {
	var settings Settings
	Check(json.Unmarshal([]byte(os.Args[3]), &settings))
	commands[os.Args[1]](os.Args[2], settings)
}

// Check ends the program if there is an error.
func Check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Must is Check for a call that has a result.
func Must[T any](result T, err error) T {
	Check(err)
	return result
}

// Emit prints an event.
func Emit(name string, value any) {
	Check(json.NewEncoder(os.Stdout).Encode(map[string]any{name: value}))
}

// Rows yields the records of the input.
func Rows(yield func(Row) bool) {
	for input := json.NewDecoder(os.Stdin); input.More(); {
		var row Row
		Check(input.Decode(&row))
		if !yield(row) {
			return
		}
	}
}

// UntilEndOfInput returns a context that ends when the input does.
func UntilEndOfInput() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		Must(io.Copy(io.Discard, os.Stdin))
		cancel()
	}()
	return ctx
}

// Bytes keeps null apart from empty.
func Bytes(text *string) []byte {
	if text == nil {
		return nil
	}
	return []byte(*text)
}

// Text is the inverse of Bytes.
func Text(bytes []byte) *string {
	if bytes == nil {
		return nil
	}
	text := string(bytes)
	return &text
}
