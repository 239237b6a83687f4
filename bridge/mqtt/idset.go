package mqtt

import "slices"

// maxIDRuns bounds an idSet. A 5.0 client within its window cannot reach it.
const maxIDRuns = receiveMaximum + 1

// idSet is a set of packet identifiers, kept as sorted runs because clients count them up.
type idSet struct {
	runs  [][2]uint16 // first and last
	count int
}

// find returns the first run that ends at or after id, and whether it holds id.
func (s *idSet) find(id uint16) (int, bool) {
	i, _ := slices.BinarySearchFunc(s.runs, id, func(run [2]uint16, id uint16) int { return int(run[1]) - int(id) })
	return i, i < len(s.runs) && s.runs[i][0] <= id
}

func (s *idSet) has(id uint16) bool {
	_, found := s.find(id)
	return found
}

func (s *idSet) add(id uint16) {
	i, found := s.find(id)
	if found {
		return
	}
	s.count++
	joinsPrevious, joinsNext := i > 0 && s.runs[i-1][1] == id-1, i < len(s.runs) && s.runs[i][0] == id+1
	switch {
	case joinsPrevious && joinsNext:
		s.runs[i-1][1] = s.runs[i][1]
		s.runs = slices.Delete(s.runs, i, i+1)
	case joinsPrevious:
		s.runs[i-1][1] = id
	case joinsNext:
		s.runs[i][0] = id
	default:
		s.runs = slices.Insert(s.runs, i, [2]uint16{id, id})
	}
}

// remove reports whether id was in the set.
func (s *idSet) remove(id uint16) bool {
	i, found := s.find(id)
	if !found {
		return false
	}
	s.count--
	switch run := s.runs[i]; {
	case run[0] == run[1]:
		s.runs = slices.Delete(s.runs, i, i+1)
	case run[0] == id:
		s.runs[i][0]++
	case run[1] == id:
		s.runs[i][1]--
	default:
		s.runs[i][1] = id - 1
		s.runs = slices.Insert(s.runs, i+1, [2]uint16{id + 1, run[1]})
	}
	return true
}

func (s *idSet) tooScattered() bool { return len(s.runs) >= maxIDRuns }
