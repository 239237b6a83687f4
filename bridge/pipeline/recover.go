package pipeline

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"

	"ferry/bridge/pipeline/step"
	"ferry/internal/varint"
	"ferry/storage/state"
)

// load brings the partition to where its stored output ends, under the definition that made that output.
// It leaves an unfinished round pending. Without a stored definition it leaves the machine nil.
func (p *partition) load() error {
	p.unload()
	values := valuesOf(p.broker, p.log)
	done, err := values.Get(p.prefix + doneKey)
	if done == nil && err == nil {
		done, err = p.carryOver()
	}
	if err != nil {
		return err
	}
	p.position = p.reader.Position(p.log)
	p.done, p.storedDone = p.position, p.position
	unfinished := intent{to: p.done}
	if done != nil {
		if p.storedDone, unfinished, err = decodeDone(done); err != nil {
			return err
		}
	}
	// If the log has lost its tail, other records will take those offsets.
	end, _ := p.lease.Intact(p.log.Index())
	truncated := unfinished.to > end
	p.storedDone, unfinished.to = min(p.storedDone, end), min(unfinished.to, end)
	p.done = max(p.storedDone, p.position)
	p.definitionJSON, err = values.Get(p.prefix + definitionKey)
	if p.definitionJSON == nil {
		return err
	}
	latest, err := p.loadSubjects(end)
	if err == nil {
		_, err = p.read(p.position, p.done, func(in *step.Input) bool {
			p.machine.replay(in)
			return true
		})
	}
	if err != nil {
		return err
	}
	// Subjects are saved before the offset that they are saved at, so a crash may have left some ahead of it.
	unfinished.to = max(unfinished.to, latest, p.done)
	if unfinished.to > p.done || len(unfinished.closed) > 0 || truncated {
		return p.repeat(unfinished)
	}
	return nil
}

// carryOver takes a single node's values into the cluster that it has founded, as its position is.
// It returns the value of doneKey, which is nil if there is nothing to carry.
func (p *partition) carryOver() ([]byte, error) {
	own, doneAt := p.broker.State(), p.prefix+doneKey
	done, err := own.Get(doneAt)
	if done == nil {
		return nil, err
	}
	var ops []state.Op
	err = own.Scan(p.prefix, func(key string, value []byte) error {
		if key != doneAt {
			ops = append(ops, state.Op{Key: key, Value: bytes.Clone(value)})
		}
		return nil
	})
	if err == nil {
		err = p.write(nil, nil, append(ops, state.Op{Key: doneAt, Value: done})...)
	}
	return done, err
}

// loadSubjects makes the machine, and returns the highest offset at which a subject was saved.
func (p *partition) loadSubjects(end int64) (latest int64, err error) {
	p.definition = definition{}
	if err := json.Unmarshal(p.definitionJSON, &p.definition); err != nil {
		return 0, fmt.Errorf("%w: %w", errSaved, err)
	}
	if !bytes.Equal(p.stepJSON, p.definitionJSON) {
		s, err := p.definition.newStep(p.age)
		if err != nil {
			return 0, err
		}
		p.step, p.stepJSON = s, p.definitionJSON
	}
	p.machine = newMachine(p.definition.Name, p.step, p.memory)
	prefix, now := p.prefix+subjectKeys, p.now()
	err = valuesOf(p.broker, p.log).Scan(prefix, func(key string, value []byte) error {
		r, name := varint.NewReader(value), string([]byte(key[len(prefix):])) // a copy, which does not keep the prefix
		at := r.Int()
		if !r.More() || p.machine.load(name, min(at, end), r.Rest(), now) != nil {
			// Its records are taken as those of a new subject. The others need not stop for it.
			p.logger.Warn("the saved state of a key cannot be read, so it begins anew", "key", name)
		} else if at > end {
			p.machine.changed(p.machine.subjects[name], true)
		}
		latest = max(latest, min(at, end))
		return nil
	})
	return latest, err
}

// repeat makes an unfinished round again.
func (p *partition) repeat(unfinished intent) error {
	r := &round{intent: unfinished, repeated: true, intended: true}
	slices.Sort(r.closed)
	if _, err := p.readInto(r, unfinished.to); err != nil {
		return err
	}
	p.machine.close(r, nil)
	p.done, p.pending = unfinished.to, r
	return nil
}

func (p *partition) unload() {
	if p.machine != nil {
		p.machine.release()
	}
	p.machine, p.pending, p.definitionJSON, p.loaded = nil, nil, nil, false
}
