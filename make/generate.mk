.PHONY: generate

generate: install ## Write the CRDs, the references and the list of the public surface
	$(BIN)/python -m hack.generate
	$(BIN)/python hack/chart_values.py
	$(BIN)/python -m hack.surface
