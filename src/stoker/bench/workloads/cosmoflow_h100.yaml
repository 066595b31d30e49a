defaults: [cosmoflow]
